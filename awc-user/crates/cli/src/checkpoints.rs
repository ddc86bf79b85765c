//! `awc checkpoint`, `log`, `diff`, `attach` and `detach`.

use std::{
    process::ExitCode,
    time::{Duration, SystemTime},
};

use awc_protocol::{
    checkpoints::{
        Ancestor, Attach, Attached, Change, Changes, CheckpointOptions, Lineage, Receipt,
    },
    client::{Client, Document, escape},
};
use awc_text::{Bytes, Seconds, Visible};
use clap::Subcommand;

use crate::{
    error::Error,
    layout::{Left, Right, table},
    output, show,
    workspaces::route,
};

#[derive(Debug, Subcommand)]
pub(super) enum Command {
    /// Save a workspace as a snapshot, while it stays mounted
    Checkpoint(CheckpointArgs),
    /// List a workspace's checkpoints, or a snapshot's ancestors
    Log {
        #[arg(value_name = "WORKSPACE_OR_SNAPSHOT")]
        of: String,
    },
    /// List the paths that differ between snapshots or workspaces
    Diff {
        /// Given alone: a workspace to compare with its last checkpoint, or a snapshot to compare
        /// with its parent
        first: String,
        /// A workspace or a snapshot to compare with the snapshot FIRST
        second: Option<String>,
    },
    /// Make a workspace's checkpoints freeze a container's cgroup
    Attach(Container),
    /// Undo `awc attach`
    Detach(Container),
}

#[derive(Debug, clap::Args)]
pub(super) struct CheckpointArgs {
    workspace: String,
    /// Give the snapshot this name
    #[arg(long, group = "naming")]
    name: Option<String>,
    /// Save under this name, and do not move the workspace's head; this needs no lease
    #[arg(long, value_name = "NAME", group = "naming")]
    save_as: Option<String>,
    /// If the name is taken, move it; the old snapshot stays under its id
    #[arg(long, requires = "naming")]
    replace: bool,
    /// Print the operation's id at once, for `awc wait`
    #[arg(long)]
    no_wait: bool,
}

#[derive(Debug, clap::Args)]
pub(super) struct Container {
    workspace: String,
    /// The cgroup, as /proc/PID/cgroup shows it. The config must mark it `freeze = true`
    cgroup: String,
}

pub(super) fn run(command: &Command, client: Client, json: bool) -> Result<ExitCode, Error> {
    let client = client.without_deadline();
    match command {
        Command::Checkpoint(args) => {
            let save = CheckpointOptions {
                name: args.name.clone().or(args.save_as.clone()),
                replace: args.replace,
                keep_head: args.save_as.is_some(),
            };
            let route = route(&args.workspace, "checkpoint");
            match args.no_wait {
                true => super::history::operations::start(client, &route, &save, json),
                false => show(&client.post(&route, &save)?, json, receipt),
            }
        }
        Command::Log { of } => log(&client, of, json),
        Command::Diff { first, second } => {
            let route = match second {
                Some(to) => format!("/v1/diff?from={}&to={}", escape(first), escape(to)),
                None => format!("/v1/diff?to={}", escape(first)),
            };
            let mut text = Vec::new();
            let warning = client.download::<Error>(&route, |piece| {
                text.extend(piece);
                Ok(())
            })?;
            warning.iter().for_each(|text| output::warn(text));
            show(&Document::from_bytes(&text), json, changes)
        }
        Command::Attach(Container { workspace, cgroup })
        | Command::Detach(Container { workspace, cgroup }) => {
            let attach = Attach {
                cgroup: cgroup.clone(),
                detach: matches!(command, Command::Detach(_)),
            };
            let answer = client.post(&route(workspace, "attach"), &attach)?;
            show(&answer, json, attached)
        }
    }
}

fn attached(Attached { cgroups }: &Attached) -> Vec<String> {
    let mut lines = vec![format!("Attached cgroups: {}", cgroups.len())];
    lines.extend(cgroups.iter().map(|path| format!("  {}", Visible(path))));
    lines
}

fn receipt(saved: &Receipt) -> Vec<String> {
    let name =
        (saved.name.as_ref()).map_or_else(String::new, |name| format!(" ({})", Visible(name)));
    let (workspace, snapshot) = (Visible(&saved.workspace), Visible(&saved.snapshot));
    let (stored, frozen) = (Bytes(saved.stored_bytes), Seconds(saved.frozen_seconds));
    let mut lines = vec![
        format!("Saved {workspace} as {snapshot}{name}."),
        format!("Stored {stored}; frozen for {frozen}."),
    ];
    if saved.point_in_time == Some(false) {
        let warning =
            "It is not a point in time: writers that were not frozen changed files meanwhile.";
        lines.push(warning.into());
        lines.push("Start them with `awc run`, or attach their cgroup with `awc attach`.".into());
    }
    if let count @ 1.. = saved.dropped {
        lines.push(format!("Sockets and device nodes left out: {count}."));
    }
    lines
}

fn log(client: &Client, of: &str, json: bool) -> Result<ExitCode, Error> {
    let (mut whole, mut next) = (Lineage::default(), Some(of.to_owned()));
    while let Some(of) = next {
        let route = format!("/v1/log?of={}", escape(&of));
        let page: Lineage = client.get_from_store(&route)?.parse()?;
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
        ("SNAPSHOT", Left),
        ("CREATED", Left),
        ("OBJECTS", Right),
        ("SIZE", Right),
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
