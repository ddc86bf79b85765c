//! `awc events` and `awc audit`: pages read by cursor, and printed as they come.

use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use hyper::StatusCode;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{Start, escape, moment, print_json, warn_of_miss};
use crate::client::{Client, Document};
use crate::error::Error;
use crate::output;
use awc_protocol::history::{Event, Place};
use awc_text::{Bytes, Visible};

#[derive(Debug, clap::Args)]
pub(crate) struct EventsArgs {
    /// Go on printing events as they happen; with --json, one on each line
    #[arg(short, long)]
    follow: bool,
    /// Only these: progress, result, error, state, note, containment, incident
    #[arg(long, value_name = "KIND", value_delimiter = ',')]
    kind: Vec<String>,
    #[command(flatten)]
    start: Start,
    /// Print this spilled payload instead
    #[arg(long, value_name = "ID", conflicts_with_all = ["follow", "kind", "after", "since"])]
    payload: Option<String>,
}

/// The records stay as they came, so that fields unknown to this client survive.
#[derive(Deserialize)]
struct Page {
    #[serde(alias = "events")]
    records: Vec<Value>,
    #[serde(flatten)]
    place: Place,
}

pub(super) fn run(client: &Client, args: &EventsArgs, json: bool) -> Result<ExitCode, Error> {
    let filter = match args.kind.is_empty() {
        true => String::new(),
        false => format!("kind={}&", escape(&args.kind.join(","))),
    };
    let print = if json { json_line } else { text_line };
    let outcome = match &args.payload {
        Some(id) => {
            let (tenant, name) = id.trim().split_once('/').unwrap_or(("-", "-"));
            let route = format!("/v1/payloads/{}/{}", escape(tenant), escape(name));
            output::json(client.get(&route)?.text())
        }
        None if args.follow => follow(
            client,
            &format!("{filter}{}", args.start.query()),
            json,
            print,
        ),
        None if json => whole(
            client,
            &format!("/v1/events?{filter}"),
            &args.start,
            "events",
        ),
        None => lines(client, &format!("/v1/events?{filter}"), &args.start, print),
    };
    ended(outcome)
}

pub(super) fn audit(client: &Client, start: &Start, json: bool) -> Result<ExitCode, Error> {
    ended(match json {
        true => whole(client, "/v1/audit?", start, "records"),
        false => lines(client, "/v1/audit?", start, json_line),
    })
}

/// A reader that has stopped reading is not a failure, and is the end.
fn ended(outcome: Result<(), Error>) -> Result<ExitCode, Error> {
    match outcome {
        Err(Error::Local(_, error)) if error.kind() == ErrorKind::BrokenPipe => {}
        outcome => outcome?,
    }
    Ok(ExitCode::SUCCESS)
}

/// Reads to the present. `route` is ready for one more parameter.
fn pages(
    client: &Client,
    (route, start): (&str, &Start),
    mut take: impl FnMut(Value) -> Result<(), Error>,
) -> Result<Place, Error> {
    let (mut query, mut missed) = (start.query(), false);
    loop {
        let Page { records, place } = client.get(&format!("{route}{query}"))?.parse()?;
        records.into_iter().try_for_each(&mut take)?;
        // The later pages' cursors are this command's own.
        missed |= place.missed && start.after.is_some();
        if !place.more {
            return Ok(Place { missed, ..place });
        }
        query = format!("after={}", place.next);
    }
}

fn lines(client: &Client, route: &str, start: &Start, print: Print) -> Result<(), Error> {
    if pages(client, (route, start), print)?.missed {
        warn_of_miss();
    }
    Ok(())
}

fn whole(client: &Client, route: &str, start: &Start, key: &str) -> Result<(), Error> {
    let mut records = Vec::new();
    let place = pages(client, (route, start), |record| {
        records.push(record);
        Ok(())
    })?;
    let mut document = json!(place);
    document[key] = records.into();
    print_json(&document)
}

fn follow(client: &Client, query: &str, json: bool, print: Print) -> Result<(), Error> {
    let mut unfinished = Vec::new();
    client.download(&format!("/v1/events/follow?{query}"), |piece| {
        unfinished.extend(piece);
        while let Some(end) = unfinished.iter().position(|&byte| byte == b'\n') {
            let line: Vec<_> = unfinished.drain(..=end).collect();
            let line = Document(String::from_utf8_lossy(&line).into());
            if line.parse::<Map<String, Value>>()?.contains_key("error") {
                return Err(Error::from_answer(StatusCode::SERVICE_UNAVAILABLE, line));
            }
            let Page { records, place } = line.parse()?;
            match (place.missed, json) {
                (true, true) => json_line(json!({"missed": true}))?,
                (true, false) => warn_of_miss(),
                (false, _) => {}
            }
            records.into_iter().try_for_each(print)?;
        }
        Ok(())
    })
}

type Print = fn(Value) -> Result<(), Error>;

fn json_line(record: Value) -> Result<(), Error> {
    (output::write_json(io::stdout(), &record.to_string())).map_err(unwritten)
}

fn text_line(event: Value) -> Result<(), Error> {
    let event: Event =
        serde_json::from_value(event).map_err(|error| Error::Answer(error.to_string()))?;
    let (at, kind) = (moment(&event.at), event.kind);
    let mut line = format!(
        "{at}  {}  {kind}  {}  {}",
        event.tenant, event.action, event.message
    );
    line.extend(event.operation.map(|id| format!("  (operation {id})")));
    let size = Bytes(event.payload.payload_bytes);
    let spilled = event.payload.spilled;
    line.extend(spilled.map(|spilled| format!("  ({size} in payload {})", spilled.id)));
    writeln!(io::stdout(), "{}", Visible(line.trim_end())).map_err(unwritten)
}

fn unwritten(error: io::Error) -> Error {
    Error::Local("write to stdout", error)
}
