//! `awc tenant offboard`.

use std::process::ExitCode;

use clap::builder::NonEmptyStringValueParser;

use super::escape;
use crate::args::Args;
use crate::client::Client;
use crate::error::Error;
use crate::layout::paragraph;
use crate::show;
use awc_protocol::offboarding::{Holding, Offboard, Offboarded};

#[derive(Debug, clap::Args)]
pub(crate) struct OffboardArgs {
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    name: String,
    /// Only say what would go and what would stay
    #[arg(long)]
    dry_run: bool,
    /// Delete workspaces even if they have changes that are in no snapshot
    #[arg(long)]
    discard: bool,
    /// Delete only its events, operations, roll-ups and spilled payloads
    #[arg(long, conflicts_with = "discard")]
    history_only: bool,
}

pub(crate) fn run(client: Client, args: &Args, which: &OffboardArgs) -> Result<ExitCode, Error> {
    let order = Offboard {
        dry_run: which.dry_run,
        discard: which.discard,
        history_only: which.history_only,
    };
    let route = format!("/v1/tenants/{}/offboard", escape(&which.name));
    let key = args.idempotency_key.as_deref();
    show(
        &client.without_deadline().post(&route, key, &order)?,
        args.json,
        render,
    )
}

fn render(report: &Offboarded) -> Vec<String> {
    let [removed, kept] = match report.dry_run {
        true => ["Would remove:", "Would keep:"],
        false => ["Removed:", "Kept:"],
    };
    let line = |holding: &Holding| {
        let label = format!(
            "  {:<20} {:>6}  ",
            holding.store.replace('_', " "),
            holding.count
        );
        paragraph(&label, &holding.note)
    };
    let mut lines = Vec::new();
    for (heading, holdings) in [(removed, &report.removed), (kept, &report.kept)] {
        let holdings = Vec::from_iter(holdings.iter().filter(|holding| holding.count > 0));
        lines.push(heading.to_owned());
        lines.extend(holdings.is_empty().then(|| "  nothing".into()));
        lines.extend(holdings.into_iter().flat_map(line));
    }
    if !report.obstacles.is_empty() {
        lines.push("As things are, it would be refused:".into());
        lines.extend((report.obstacles.iter()).flat_map(|obstacle| paragraph("  ", obstacle)));
    }
    lines
}
