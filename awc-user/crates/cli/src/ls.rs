//! `awc ls`: the workspaces on this host and the snapshots in the store, as one document.

use std::process::ExitCode;

use serde_json::{Map, Value};

use super::args::Args;
use super::client::Client;
use super::error::Error;
use super::{output, snapshots, workspaces};

#[derive(Debug, clap::Args)]
#[group(multiple = false)]
pub(super) struct LsArgs {
    /// Only workspaces, which works while the store is down
    #[arg(long)]
    workspaces: bool,
    /// Only snapshots
    #[arg(long)]
    snapshots: bool,
}

pub(super) fn run(client: &Client, args: &Args, only: &LsArgs) -> Result<ExitCode, Error> {
    let mut merged = Map::new();
    if !only.snapshots {
        let document = client.get(workspaces::WORKSPACES)?;
        merged.extend(document.parse::<Map<_, _>>()?);
        // At once, so that they are seen even if the store then fails.
        if !args.json {
            let mut lines = workspaces::render(&document.parse()?);
            lines.extend((!only.workspaces).then(String::new));
            output::lines(&lines)?;
        }
    }
    if !only.workspaces {
        let document = client.get(snapshots::SNAPSHOTS)?;
        merged.extend(document.parse::<Map<_, _>>()?);
        if !args.json {
            output::lines(&snapshots::snapshots(&document.parse()?))?;
        }
    }
    if args.json {
        output::json(&Value::Object(merged).to_string())?;
    }
    Ok(ExitCode::SUCCESS)
}
