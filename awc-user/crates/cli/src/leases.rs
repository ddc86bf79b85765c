//! `awc lease`, `awc gc` and what `awc snapshot rm` prints.

use std::process::ExitCode;

use clap::Subcommand;
use clap::builder::NonEmptyStringValueParser;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::args::Args;
use super::client::Client;
use super::error::Error;
use super::layout::{Align, paragraph, table};
use super::show;
use awc_protocol::{
    leases::{Lease, LeaseState, Leases},
    store::{Collect, Collected, RemovedSnapshot},
};
use awc_text::{Bytes, Visible};

const LEASES: &str = "/v1/leases";

#[derive(Debug, Subcommand)]
pub(super) enum Command {
    /// Show which host may publish each workspace, or end a lease
    Lease {
        #[command(subcommand)]
        command: Option<LeaseCommand>,
    },
    /// Delete from the store what no snapshot or workspace needs
    Gc {
        /// Only say what would be deleted
        #[arg(long)]
        dry_run: bool,
        /// End unfinished uploads that have written nothing for this long [default: 24h]
        #[arg(long, value_name = "DURATION")]
        abandon_after: Option<humantime::Duration>,
    },
}

#[derive(Debug, Subcommand)]
pub(super) enum LeaseCommand {
    /// Show one workspace's lease and head, or all (the default)
    Show {
        #[arg(value_parser = NonEmptyStringValueParser::new())]
        workspace: Option<String>,
    },
    /// End a lease. Its holder keeps its files, and can no longer publish them
    Revoke {
        #[arg(value_parser = NonEmptyStringValueParser::new())]
        workspace: String,
    },
}

pub(super) fn run(command: &Command, client: Client, args: &Args) -> Result<ExitCode, Error> {
    let (key, json) = (args.idempotency_key.as_deref(), args.json);
    let client = client.without_deadline();
    let route = |name, rest| {
        format!(
            "{LEASES}/{}{rest}",
            utf8_percent_encode(name, NON_ALPHANUMERIC)
        )
    };
    let one = |lease: &Lease| leases(std::slice::from_ref(lease));
    match command {
        Command::Lease { command } => match command {
            None | Some(LeaseCommand::Show { workspace: None }) => {
                show(&client.get(LEASES)?, json, |all: &Leases| {
                    leases(&all.leases)
                })
            }
            Some(LeaseCommand::Show {
                workspace: Some(name),
            }) => show(&client.get(&route(name, ""))?, json, one),
            Some(LeaseCommand::Revoke { workspace }) => show(
                &client.post(&route(workspace, "/revoke"), key, &())?,
                json,
                one,
            ),
        },
        Command::Gc {
            dry_run,
            abandon_after,
        } => {
            let request = Collect {
                dry_run: *dry_run,
                abandon_after_seconds: abandon_after.map(|after| after.as_secs()),
            };
            show(&client.post("/v1/gc", key, &request)?, json, collected)
        }
    }
}

fn leases(leases: &[Lease]) -> Vec<String> {
    if leases.is_empty() {
        return vec!["No leases. A writable mount takes one.".into()];
    }
    let row = |lease: &Lease| {
        let state = match lease.state {
            LeaseState::Active => "ACTIVE",
            LeaseState::Expired => "EXPIRED",
            LeaseState::Released => "RELEASED",
            LeaseState::Revoked => "REVOKED",
        };
        [
            lease.workspace.clone(),
            state.into(),
            lease.generation.to_string(),
            lease.host.clone(),
            lease.expires.clone().unwrap_or_else(|| "-".into()),
            lease.head.clone(),
        ]
    };
    let columns = [
        "WORKSPACE",
        "LEASE",
        "GENERATION",
        "HOST",
        "EXPIRES",
        "HEAD",
    ];
    table(
        columns.map(|heading| (heading, Align::Left)),
        leases.iter().map(row),
    )
}

fn collected(done: &Collected) -> Vec<String> {
    let verb = if done.dry_run {
        "Would delete"
    } else {
        "Deleted"
    };
    let mut lines = vec![format!(
        "{verb} {}. Snapshots: {}. Packs: {}.",
        Bytes(done.bytes),
        done.snapshots,
        done.packs
    )];
    if done.staging_files > 0 {
        lines.push(format!(
            "Staging files of interrupted writes: {}.",
            done.staging_files
        ));
    }
    if done.versioned {
        lines.extend(paragraph(
            "",
            "The bucket has versioning on, so deleting frees no space until a lifecycle rule \
             expires the old versions. `sudo awc doctor` gives the rule.",
        ));
    }
    if done.unfinished_uploads > 0 {
        lines.push(format!(
            "Unfinished uploads left alone: {}. See --abandon-after.",
            done.unfinished_uploads
        ));
    }
    for kept in &done.kept {
        let (snapshot, workspace) = (&kept.snapshot, &kept.workspace);
        let text = match &kept.host {
            Some(host) => format!("{snapshot}, which {workspace} uses on {host}."),
            None => format!("{snapshot}, the head of {workspace}."),
        };
        lines.extend(paragraph("Kept ", &text));
    }
    lines
}

pub(super) fn removed(done: &RemovedSnapshot) -> Vec<String> {
    vec![format!(
        "Removed {}. `awc gc` frees its space once no workspace needs it.",
        Visible(&done.snapshot)
    )]
}
