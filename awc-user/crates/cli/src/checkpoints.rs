//! `awc checkpoint`, `log`, `diff`, `attach` and `detach`.

use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use clap::Subcommand;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::args::Args;
use super::client::{Client, Document};
use super::error::Error;
use super::layout::{Align, table};
use super::workspaces::route;
use super::{output, show};
use awc_protocol::checkpoints::Change;
use awc_protocol::checkpoints::Receipt;
use awc_protocol::checkpoints::{Ancestor, Changes, Lineage};
use awc_protocol::checkpoints::{Attach, Attached, Save};
use awc_text::{Bytes, Seconds, Visible};

#[derive(Debug, Subcommand)]
pub(super) enum Command {
    /// Publish a workspace's state as a snapshot; it stays mounted
    Checkpoint {
        workspace: String,
        /// Give the snapshot this name
        #[arg(long, group = "naming")]
        name: Option<String>,
        /// Save under this name and leave the workspace's head; this needs no lease
        #[arg(long, value_name = "NAME", group = "naming")]
        save_as: Option<String>,
        /// Move the name if it is taken; the old snapshot stays under its id
        #[arg(long, requires = "naming")]
        replace: bool,
        /// Print the operation's id at once, for `awc wait`
        #[arg(long)]
        no_wait: bool,
    },
    /// List a workspace's checkpoints, or a snapshot's ancestors
    Log {
        #[arg(value_name = "WORKSPACE_OR_SNAPSHOT")]
        of: String,
    },
    /// List the paths that differ between two trees
    Diff {
        /// Alone: a workspace, against its last checkpoint, or a snapshot, against its parent
        first: String,
        /// A workspace or a snapshot, against the snapshot FIRST
        second: Option<String>,
    },
    /// Have a workspace's checkpoints freeze a container's cgroup
    Attach(Container),
    /// Undo `awc attach`
    Detach(Container),
}

#[derive(Debug, clap::Args)]
pub(super) struct Container {
    workspace: String,
    /// As /proc/PID/cgroup shows it, in a subtree that the config marks `freeze = true`
    cgroup: String,
}

pub(super) fn run(command: &Command, client: Client, args: &Args) -> Result<ExitCode, Error> {
    let (client, key) = (client.without_deadline(), args.idempotency_key.as_deref());
    match command {
        Command::Checkpoint {
            workspace,
            name,
            save_as,
            replace,
            no_wait,
        } => {
            let save = Save {
                name: name.clone().or(save_as.clone()),
                replace: *replace,
                keep_head: save_as.is_some(),
            };
            let route = route(workspace, "checkpoint");
            match no_wait {
                true => super::history::operations::start(client, args, &route, &save),
                false => show(&client.post(&route, key, &save)?, args.json, receipt),
            }
        }
        Command::Log { of } => log(&client, of, args.json),
        Command::Diff { first, second } => {
            let route = match second {
                Some(to) => format!("/v1/diff?from={}&to={}", escape(first), escape(to)),
                None => format!("/v1/diff?to={}", escape(first)),
            };
            let mut text = Vec::new();
            client.download(&route, |piece| {
                text.extend(piece);
                Ok(())
            })?;
            show(
                &Document(String::from_utf8_lossy(&text).into()),
                args.json,
                changes,
            )
        }
        Command::Attach(Container { workspace, cgroup })
        | Command::Detach(Container { workspace, cgroup }) => {
            let attach = Attach {
                cgroup: cgroup.clone(),
                detach: matches!(command, Command::Detach(_)),
            };
            show(
                &client.post(&route(workspace, "attach"), key, &attach)?,
                args.json,
                |now: &Attached| {
                    let lines = now
                        .cgroups
                        .iter()
                        .map(|path| format!("  {}", Visible(path)));
                    [format!("Attached cgroups: {}", now.cgroups.len())]
                        .into_iter()
                        .chain(lines)
                        .collect()
                },
            )
        }
    }
}

fn escape(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}

fn receipt(saved: &Receipt) -> Vec<String> {
    let name =
        (saved.name.as_ref()).map_or_else(String::new, |name| format!(" ({})", Visible(name)));
    let mut lines = vec![
        format!(
            "Saved {} as {}{name}.",
            Visible(&saved.workspace),
            Visible(&saved.snapshot)
        ),
        format!(
            "Stored {}; frozen for {}.",
            Bytes(saved.stored_bytes),
            Seconds(saved.frozen_seconds)
        ),
    ];
    if saved.point_in_time == Some(false) {
        lines.push(
            "It is not a point in time: writers that were not frozen changed files meanwhile."
                .into(),
        );
        lines.push("Start them with `awc run`, or attach their cgroup with `awc attach`.".into());
    }
    if saved.dropped > 0 {
        lines.push(format!(
            "Sockets and device nodes left out: {}.",
            saved.dropped
        ));
    }
    lines
}

fn log(client: &Client, of: &str, json: bool) -> Result<ExitCode, Error> {
    let (mut whole, mut next) = (Lineage::default(), Some(of.to_owned()));
    while let Some(of) = next {
        let page: Lineage = client
            .get(&format!("/v1/log?of={}", escape(&of)))?
            .parse()?;
        whole.snapshots.extend(page.snapshots);
        next = page.next;
    }
    let row = |ancestor: &Ancestor| {
        let created = SystemTime::UNIX_EPOCH + Duration::from_secs(ancestor.created_at);
        [
            ancestor.snapshot.clone(),
            humantime::format_rfc3339_seconds(created).to_string(),
            ancestor.objects.to_string(),
            Bytes(ancestor.bytes).to_string(),
        ]
    };
    let columns = [
        ("SNAPSHOT", Align::Left),
        ("CREATED", Align::Left),
        ("OBJECTS", Align::Right),
        ("SIZE", Align::Right),
    ];
    match json {
        true => output::json(&serde_json::json!(whole).to_string())?,
        false => output::lines(&table(columns, whole.snapshots.iter().map(row)))?,
    }
    Ok(ExitCode::SUCCESS)
}

fn changes(Changes { changes }: &Changes) -> Vec<String> {
    let lines = changes.iter().map(|difference| {
        let word = match difference.change {
            Change::Added => "added",
            Change::Removed => "removed",
            Change::Modified => "modified",
            Change::Metadata => "metadata",
        };
        format!("{word:<9} {}", Visible(&difference.path))
    });
    lines.collect()
}
