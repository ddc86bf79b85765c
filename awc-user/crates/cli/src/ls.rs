//! `awc ls`: the workspaces on this host and the snapshots in the store, as one document.

use std::process::ExitCode;

use awc_protocol::client::Client;
use serde_json::{Map, Value};

use crate::{error::Error, output, snapshots, workspaces};

#[derive(Debug, clap::Args)]
#[group(multiple = false)]
pub(super) struct LsArgs {
    /// List only workspaces; this works while the store is down
    #[arg(long)]
    workspaces: bool,
    /// List only snapshots
    #[arg(long)]
    snapshots: bool,
}

pub(super) fn run(client: &Client, only: &LsArgs, json: bool) -> Result<ExitCode, Error> {
    let mut merged = Map::new();
    if !only.snapshots {
        let document = client.get(workspaces::WORKSPACES)?;
        merged.extend(document.parse::<Map<_, _>>()?);
        // Workspaces are printed at once, so that they are seen even if the store then fails.
        if !json {
            let mut lines = workspaces::render(&document.parse()?);
            lines.extend((!only.workspaces).then(String::new));
            output::lines(&lines)?;
        }
    }
    if !only.workspaces {
        let document = client.get(snapshots::SNAPSHOTS)?;
        merged.extend(document.parse::<Map<_, _>>()?);
        if !json {
            output::lines(&snapshots::snapshots(&document.parse()?))?;
        }
    }
    if json {
        output::json(&Value::Object(merged).to_string())?;
    }
    Ok(ExitCode::SUCCESS)
}
