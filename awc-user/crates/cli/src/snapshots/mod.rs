//! The commands for snapshots and the cache.

mod export;
mod import;
mod render;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::Subcommand;
use clap::builder::NonEmptyStringValueParser;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

pub(super) use self::render::snapshots;
use super::args::Args;
use super::client::Client;
use super::error::Error;
use super::show;
use awc_protocol::{cache::Part, snapshots::CopyTo};

pub(super) const SNAPSHOTS: &str = "/v1/snapshots";
const PREFETCH: &str = "/v1/cache/prefetch";

#[derive(Debug, Subcommand)]
pub(super) enum Command {
    /// Make a snapshot of a directory or a tar
    Import {
        /// A directory, a tar (plain, gzip or zstd), or - for a tar on stdin
        source: PathBuf,
        /// The snapshot's name
        #[arg(long, value_parser = NonEmptyStringValueParser::new())]
        name: String,
        /// Move the name if it is taken; the old snapshot stays under its id
        #[arg(long)]
        replace: bool,
        /// Apply a tar from `awc export --changes` to this snapshot
        #[arg(long, value_name = "SNAPSHOT", value_parser = NonEmptyStringValueParser::new())]
        onto: Option<String>,
    },
    /// Write a workspace or a snapshot as a pax tar
    Export {
        /// A workspace on this host or, if there is none of that name, a snapshot
        #[arg(value_name = "WORKSPACE_OR_SNAPSHOT", value_parser = NonEmptyStringValueParser::new())]
        which: String,
        /// Take the snapshot, even if a workspace has its name
        #[arg(long)]
        snapshot: bool,
        /// Only the workspace's own changes, with its deletions; this needs no store
        #[arg(long, conflicts_with = "snapshot")]
        changes: bool,
        /// Export a workspace whatever its size (root only)
        #[arg(long, conflicts_with = "snapshot")]
        ignore_quota: bool,
        /// Where to; - is stdout
        #[arg(short, long, value_name = "FILE")]
        output: PathBuf,
    },
    /// Read all of a snapshot from the store, and check every hash
    Verify(Which),
    /// Bring a snapshot into the cache
    Prefetch {
        #[command(flatten)]
        part: WhichPart,
        /// Print the operation's id at once, for `awc wait`
        #[arg(long)]
        no_wait: bool,
    },
    /// Show what the cache holds, or pin a snapshot in it
    Cache {
        #[command(subcommand)]
        command: Option<CacheCommand>,
    },
    /// Manage snapshots
    #[command(subcommand)]
    Snapshot(SnapshotCommand),
}

#[derive(Debug, Subcommand)]
pub(super) enum CacheCommand {
    /// Show each tenant's segments, hits and pins (the default)
    Status,
    /// Bring a snapshot into the cache, and keep it there
    Pin(WhichPart),
    /// Take away a pin, given as it was made
    Unpin(WhichPart),
}

#[derive(Debug, Subcommand)]
pub(super) enum SnapshotCommand {
    /// Take a snapshot and its name out of use; `awc gc` frees the space
    Rm(Which),
    /// Give another tenant a copy of its own (root only)
    Copy {
        #[command(flatten)]
        which: Which,
        /// Who gets it
        #[arg(long, value_name = "TENANT")]
        to_tenant: String,
        /// The copy's name, if not the same
        #[arg(long)]
        name: Option<String>,
        /// Move the name if that tenant has it already
        #[arg(long)]
        replace: bool,
    },
}

#[derive(Debug, clap::Args)]
pub(super) struct Which {
    /// A snapshot's name or id
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    snapshot: String,
}

#[derive(Debug, clap::Args)]
pub(super) struct WhichPart {
    #[command(flatten)]
    which: Which,
    /// Only this file or directory, from the snapshot's root
    path: Option<String>,
}

impl From<&WhichPart> for Part {
    fn from(WhichPart { which, path }: &WhichPart) -> Self {
        let (snapshot, path) = (which.snapshot.clone(), path.clone());
        Self { snapshot, path }
    }
}

pub(super) fn run(command: &Command, client: Client, args: &Args) -> Result<ExitCode, Error> {
    let (key, json) = (args.idempotency_key.as_deref(), args.json);
    let client = client.without_deadline();
    let post = |route, part: &WhichPart| client.post(route, key, &Part::from(part));
    match command {
        Command::Import {
            source,
            name,
            replace,
            onto,
        } => {
            let mut route = route(name, &format!("?replace={replace}"));
            if let Some(onto) = onto {
                route += &format!("&onto={}", utf8_percent_encode(onto, NON_ALPHANUMERIC));
            }
            show(
                &import::send(&client, &route, key, source)?,
                json,
                render::published,
            )
        }
        Command::Export {
            which,
            snapshot,
            changes,
            ignore_quota,
            output,
        } => {
            let query = format!("tar?ignore_quota={ignore_quota}&changes={changes}");
            let of_workspace = super::workspaces::route(which, &query);
            let of_snapshot = route(which, "/tar");
            let routes = match (
                *snapshot || which.parse::<awc_snapshot::Name>().is_err(),
                *ignore_quota || *changes,
            ) {
                (_, true) => (&of_workspace, None),
                (true, _) => (&of_snapshot, None),
                _ => (&of_workspace, Some(&of_snapshot)),
            };
            export::run(&client, routes, output, json)
        }
        Command::Verify(which) => show(
            &client.get(&route(&which.snapshot, "/verify"))?,
            json,
            |done| render::covered("Verified", done),
        ),
        Command::Prefetch { part, no_wait } if *no_wait => {
            super::history::operations::start(client, args, PREFETCH, &Part::from(part))
        }
        Command::Prefetch { part, .. } => show(&post(PREFETCH, part)?, json, |done| {
            render::covered("Cached", done)
        }),
        Command::Cache { command } => match command {
            None | Some(CacheCommand::Status) => {
                show(&client.get("/v1/cache")?, json, render::cache)
            }
            Some(CacheCommand::Pin(part)) => show(&post("/v1/cache/pin", part)?, json, |done| {
                render::covered("Pinned", done)
            }),
            Some(CacheCommand::Unpin(part)) => {
                show(&post("/v1/cache/unpin", part)?, json, render::unpinned)
            }
        },
        Command::Snapshot(SnapshotCommand::Rm(which)) => show(
            &client.post(&route(&which.snapshot, "/remove"), key, &())?,
            json,
            super::leases::removed,
        ),
        Command::Snapshot(SnapshotCommand::Copy {
            which,
            to_tenant,
            name,
            replace,
        }) => {
            let to = CopyTo {
                to_tenant: to_tenant.clone(),
                name: name.clone(),
                replace: *replace,
            };
            show(
                &client.post(&route(&which.snapshot, "/copy"), key, &to)?,
                json,
                render::published,
            )
        }
    }
}

fn route(snapshot: &str, rest: &str) -> String {
    format!(
        "{SNAPSHOTS}/{}{rest}",
        utf8_percent_encode(snapshot, NON_ALPHANUMERIC)
    )
}

/// On stderr, if that is a terminal. It clears itself when dropped.
fn progress(total: Option<u64>) -> ProgressBar {
    let (bar, template) = match total {
        Some(total) => (
            ProgressBar::new(total),
            "{wide_bar} {bytes} of {total_bytes}, {bytes_per_sec}, {eta} left",
        ),
        None => (
            ProgressBar::new_spinner(),
            "{spinner} {bytes}, {bytes_per_sec}, {elapsed}",
        ),
    };
    bar.set_style(ProgressStyle::with_template(template).expect("the templates are valid"));
    bar.enable_steady_tick(Duration::from_millis(100));
    bar.with_finish(ProgressFinish::AndClear)
}
