//! The commands for events, operations, incidents and the audit trail.

mod chart;
mod csv;
mod events;
mod explain;
pub(super) mod offboard;
pub(super) mod operations;
pub(super) mod usage;

use std::process::ExitCode;
use std::time::Duration;

use clap::Subcommand;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::args::Args;
use super::client::Client;
use super::error::Error;
use super::{output, show};
use awc_protocol::history::{Note, Noted, Notes};

#[derive(Debug, Subcommand)]
pub(super) enum Command {
    /// Show what has happened: progress, results, errors, changes of state and containment
    Events(events::EventsArgs),
    /// Add a note to a tenant's events, such as the start of a job (root only)
    Note { message: String },
    /// List the imports, checkpoints, exports and prefetches under way
    Operations,
    /// Wait for an operation to end, and show its result
    Wait {
        id: String,
        /// Give up after this long; the operation goes on
        #[arg(long, value_name = "TIME", value_parser = span)]
        timeout: Option<Duration>,
    },
    /// Show what filled or stalled a volume, who wrote most, and what the daemon did
    Explain {
        /// How far back to look
        #[arg(long, value_name = "TIME", value_parser = span, default_value = "24h")]
        since: Duration,
        /// Print each incident's writers and files as CSV
        #[arg(long, conflicts_with = "json")]
        csv: bool,
    },
    /// Export the audit trail as JSON Lines (root only)
    Audit(Start),
}

#[derive(Debug, clap::Args)]
pub(super) struct Start {
    /// Start after this cursor
    #[arg(long, value_name = "CURSOR", conflicts_with = "since")]
    after: Option<u64>,
    /// Start this long ago, such as 12h
    #[arg(long, value_name = "TIME", value_parser = span)]
    since: Option<Duration>,
}

impl Start {
    fn query(&self) -> String {
        match (self.after, self.since) {
            (Some(cursor), _) => format!("after={cursor}"),
            (None, Some(since)) => since_query(since),
            (None, None) => String::new(),
        }
    }
}

pub(super) fn run(command: &Command, client: Client, args: &Args) -> Result<ExitCode, Error> {
    match command {
        Command::Events(which) => events::run(&client, which, args.json),
        Command::Audit(start) => events::audit(&client, start, args.json),
        Command::Note { message } => {
            let (message, payload) = (message.clone(), serde_json::Value::Null);
            let notes = vec![Note { message, payload }];
            let key = args.idempotency_key.as_deref();
            let noted = client.post("/v1/notes", key, &Notes { notes })?;
            show(&noted, args.json, |_: &Noted| vec!["Noted.".into()])
        }
        Command::Operations => show(&client.get("/v1/operations")?, args.json, operations::list),
        Command::Wait { id, timeout } => operations::wait(client, id, *timeout, args.json),
        Command::Explain { since, csv } => {
            let document = client.get(&format!("/v1/explain?{}", since_query(*since)))?;
            let render = if *csv { explain::csv } else { explain::render };
            show(&document, args.json, render)
        }
    }
}

/// A length of time, as people type it.
fn span(typed: &str) -> Result<Duration, String> {
    humantime::parse_duration(&typed.trim().to_lowercase())
        .map_err(|_| "write a number and a unit, such as 90s, 30m, 12h or 7d".into())
}

fn since_query(since: Duration) -> String {
    let seconds = since
        .as_secs()
        .saturating_add((since.subsec_nanos() > 0).into());
    format!("since_seconds={seconds}")
}

fn escape(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}

/// One of the daemon's times, to the second.
fn moment(at: &str) -> String {
    at.get(..19).unwrap_or(at).replace('T', " ")
}

/// Milliseconds since 1970.
fn instant(at: &str) -> u64 {
    let at = humantime::parse_rfc3339(at).ok();
    let since = at.and_then(|at| at.duration_since(std::time::UNIX_EPOCH).ok());
    crate::history::millis(since.unwrap_or_default())
}

fn warn_of_miss() {
    eprintln!("awc: warning: some records after the cursor have been trimmed or have expired");
}

fn print_json(document: &serde_json::Value) -> Result<(), Error> {
    output::json(&document.to_string())
}

fn millis(span: Duration) -> u64 {
    span.as_millis().try_into().unwrap_or(u64::MAX)
}
