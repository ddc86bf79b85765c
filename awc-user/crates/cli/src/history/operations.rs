//! Leaving an operation, and picking it up again.

use std::process::ExitCode;
use std::time::Duration;

use hyper::StatusCode;
use serde::Serialize;

use super::{escape, moment};
use crate::args::Args;
use crate::client::{Client, Document};
use crate::error::Error;
use crate::history::millis;
use crate::layout::Align::{Left, Right};
use crate::layout::table;
use crate::show;
use awc_protocol::history::Stage;
use awc_protocol::history::{Operation, Operations};
use awc_text::{Bytes, Visible};

/// Starts an operation, and prints its id without waiting for it.
pub(crate) fn start(
    client: Client,
    args: &Args,
    route: &str,
    body: &impl Serialize,
) -> Result<ExitCode, Error> {
    let started = (client.leaving()).post(route, args.idempotency_key.as_deref(), body)?;
    show(&started, args.json, |started: &Operation| {
        vec![Visible(&started.id).to_string()]
    })
}

/// It fails as the operation's own command would have.
pub(super) fn wait(
    client: Client,
    id: &str,
    timeout: Option<Duration>,
    json: bool,
) -> Result<ExitCode, Error> {
    let wait_ms = timeout.map_or(u64::MAX, millis);
    let route = format!("/v1/operations/{}?wait_ms={wait_ms}", escape(id));
    let client = client.without_deadline();
    let document = client.get(&route)?;
    let operation: Operation = document.parse()?;
    let what = format!("the {} of {}", operation.action, operation.target);
    let failure = |code, message: String| {
        let error = serde_json::json!({"code": code, "class": "other", "message": message});
        Document(serde_json::json!({ "error": error }).to_string())
    };
    let failure = match (operation.state, operation.payload.spilled) {
        (Stage::Succeeded, _) => return show(&document, json, result),
        (Stage::Running, _) => {
            let done = Bytes(operation.done_bytes);
            failure(
                "DEADLINE_EXCEEDED",
                format!("{what} is still running, with {done} done; wait again"),
            )
        }
        (Stage::Interrupted, _) => failure(
            "ABORTED",
            format!("{what} was interrupted: its client left or awcd stopped; run it again"),
        ),
        (Stage::Failed, Some(spilled)) => client.get(&format!("/v1/payloads/{}", spilled.id))?,
        (Stage::Failed, None) if operation.payload.payload.is_null() => failure(
            "INTERNAL",
            format!(
                "{what} failed, and the error was past history.max_payload_bytes; see `awc events`"
            ),
        ),
        (Stage::Failed, None) => Document(operation.payload.payload.to_string()),
    };
    Err(Error::from_answer(StatusCode::OK, failure))
}

fn result(operation: &Operation) -> Vec<String> {
    let mut lines = vec![format!(
        "The {} of {} succeeded.",
        operation.action, operation.target
    )];
    let fields = operation.payload.payload.as_object().into_iter().flatten();
    for (name, value) in fields.filter(|(_, value)| !value.is_null()) {
        let value = (value.as_str()).map_or_else(|| value.to_string(), Into::into);
        lines.push(format!("  {name}: {value}"));
    }
    let spilled = operation.payload.spilled.iter();
    lines.extend(
        spilled
            .map(|spilled| format!("  `awc events --payload {}` prints its result.", spilled.id)),
    );
    (lines.iter().map(|line| Visible(line).to_string())).collect()
}

pub(super) fn list(Operations { operations }: &Operations) -> Vec<String> {
    if operations.is_empty() {
        return vec!["No operation is under way.".into()];
    }
    let row = |operation: &Operation| {
        [
            operation.id.clone(),
            operation.tenant.clone(),
            moment(&operation.started_at),
            Bytes(operation.done_bytes).to_string(),
            format!("{} {}", operation.action, operation.target),
        ]
    };
    let columns = [
        ("ID", Left),
        ("TENANT", Left),
        ("STARTED (UTC)", Left),
        ("DONE", Right),
        ("OPERATION", Left),
    ];
    table(columns, operations.iter().map(row))
}
