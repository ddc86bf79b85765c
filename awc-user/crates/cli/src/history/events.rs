//! `awc events` and `awc audit`: pages read by cursor, and printed as they come.

use std::{
    io::{self, ErrorKind, Write},
    process::ExitCode,
};

use awc_protocol::{
    client::{self, Client, Document, escape},
    history::{Event, PageEnd},
};
use awc_text::{Bytes, Visible};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{StartArgs, short_time};
use crate::{error::Error, output};

const MISSED: &str = "some records after the cursor have been trimmed or have expired";

#[derive(Debug, clap::Args)]
pub(crate) struct EventsArgs {
    /// Keep printing events as they happen; with --json, one on each line
    #[arg(short, long)]
    follow: bool,
    /// Only these kinds: progress, result, error, state, note, containment, incident
    #[arg(long, value_name = "KIND", value_delimiter = ',')]
    kind: Vec<String>,
    #[command(flatten)]
    start: StartArgs,
    /// Print the large payload that an event refers to by this id
    #[arg(long, value_name = "ID", conflicts_with_all = ["follow", "kind", "after", "since"])]
    payload: Option<String>,
}

/// The records stay as they came, so that fields unknown to this client survive.
#[derive(Deserialize)]
struct Page {
    #[serde(alias = "events")]
    records: Vec<Value>,
    #[serde(flatten)]
    place: PageEnd,
}

pub(super) fn run(client: &Client, args: &EventsArgs, json: bool) -> Result<ExitCode, Error> {
    let filter = match args.kind.is_empty() {
        true => String::new(),
        false => format!("kind={}&", escape(&args.kind.join(","))),
    };
    let route = format!("/v1/events?{filter}");
    let outcome = match &args.payload {
        Some(id) => {
            let (tenant, name) = id.trim().split_once('/').unwrap_or(("-", "-"));
            let route = format!("/v1/payloads/{}/{}", escape(tenant), escape(name));
            output::json(client.get(&route)?.text())
        }
        None if args.follow => follow(client, &format!("{filter}{}", args.start.query()), json),
        None if json => print_document(client, &route, &args.start, "events"),
        None => print_lines(client, &route, &args.start, text_line),
    };
    exit_code(outcome)
}

pub(super) fn audit(client: &Client, start: &StartArgs, json: bool) -> Result<ExitCode, Error> {
    exit_code(match json {
        true => print_document(client, "/v1/audit?", start, "records"),
        false => print_lines(client, "/v1/audit?", start, json_line),
    })
}

/// A closed pipe on stdout ends the command, and is not a failure.
fn exit_code(outcome: Result<(), Error>) -> Result<ExitCode, Error> {
    match outcome {
        Err(Error::Local(_, error)) if error.kind() == ErrorKind::BrokenPipe => {}
        outcome => outcome?,
    }
    Ok(ExitCode::SUCCESS)
}

/// Passes every record from `start` until now to `take`. `route` must end in `?` or `&`.
fn read_pages(
    client: &Client,
    (route, start): (&str, &StartArgs),
    mut take: impl FnMut(Value) -> Result<(), Error>,
) -> Result<PageEnd, Error> {
    let (mut query, mut missed) = (start.query(), false);
    loop {
        let Page { records, place } = client.get(&format!("{route}{query}"))?.parse()?;
        records.into_iter().try_for_each(&mut take)?;
        // A gap is reported only if the user gave a cursor, not for this command's own cursors.
        missed |= place.missed && start.after.is_some();
        if !place.more {
            return Ok(PageEnd { missed, ..place });
        }
        query = format!("after={}", place.next);
    }
}

fn print_lines(client: &Client, route: &str, start: &StartArgs, print: Print) -> Result<(), Error> {
    if read_pages(client, (route, start), print)?.missed {
        output::warn(MISSED);
    }
    Ok(())
}

fn print_document(client: &Client, route: &str, start: &StartArgs, key: &str) -> Result<(), Error> {
    let mut records = Vec::new();
    let place = read_pages(client, (route, start), |record| {
        records.push(record);
        Ok(())
    })?;
    let mut document = json!(place);
    document[key] = records.into();
    output::json(&document.to_string())
}

fn follow(client: &Client, query: &str, json: bool) -> Result<(), Error> {
    let print = if json { json_line } else { text_line };
    let mut unfinished = Vec::new();
    let warning = client.download::<Error>(&format!("/v1/events/follow?{query}"), |piece| {
        unfinished.extend(piece);
        while let Some(end) = unfinished.iter().position(|&byte| byte == b'\n') {
            let line: Vec<_> = unfinished.drain(..=end).collect();
            let line = Document::from_bytes(&line);
            if line.parse::<Map<String, Value>>()?.contains_key("error") {
                return Err(client::Error::from_failure(line).into());
            }
            let Page { records, place } = line.parse()?;
            match (place.missed, json) {
                (true, true) => json_line(json!({"missed": true}))?,
                (true, false) => output::warn(MISSED),
                (false, _) => {}
            }
            records.into_iter().try_for_each(print)?;
        }
        Ok(())
    })?;
    warning.iter().for_each(|text| output::warn(text));
    Ok(())
}

type Print = fn(Value) -> Result<(), Error>;

fn json_line(record: Value) -> Result<(), Error> {
    (output::write_json(io::stdout(), &record.to_string())).map_err(write_error)
}

fn text_line(event: Value) -> Result<(), Error> {
    let event: Event =
        serde_json::from_value(event).map_err(|error| client::Error::Answer(error.to_string()))?;
    let (at, kind) = (short_time(&event.at), event.kind);
    let (tenant, action, message) = (&event.tenant, &event.action, &event.message);
    let mut line = format!("{at}  {tenant}  {kind}  {action}  {message}");
    line.extend(event.operation.map(|id| format!("  (operation {id})")));
    let size = Bytes(event.payload.payload_bytes);
    let spilled = event.payload.spilled;
    line.extend(spilled.map(|spilled| format!("  ({size} in payload {})", spilled.id)));
    writeln!(io::stdout(), "{}", Visible(line.trim_end())).map_err(write_error)
}

fn write_error(error: io::Error) -> Error {
    Error::Local("write to stdout", error)
}
