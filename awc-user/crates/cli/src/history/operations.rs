//! `--no-wait`, `awc wait` and `awc operations`: long operations that outlive their client.

use std::{process::ExitCode, time::Duration};

use awc_protocol::{
    client::{self, Client, Document, escape},
    history::{Operation, OperationState, Operations},
};
use awc_text::{Bytes, Visible};
use serde::Serialize;

use super::{millis, short_time};
use crate::{
    error::Error,
    layout::{Left, Right, table},
    show,
};

/// Starts an operation, and prints its id without waiting for it.
pub(crate) fn start(
    client: Client,
    route: &str,
    body: &impl Serialize,
    json: bool,
) -> Result<ExitCode, Error> {
    let started = client.without_waiting().post(route, body)?;
    show(&started, json, |started: &Operation| {
        vec![Visible(&started.id).to_string()]
    })
}

/// Waits for an operation. If the operation failed, this fails as its own command would have.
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
        (OperationState::Succeeded, _) => return show(&document, json, result),
        (OperationState::Running, _) => {
            let done = Bytes(operation.done_bytes);
            let message = format!("{what} is still running, with {done} done; wait again");
            failure("DEADLINE_EXCEEDED", message)
        }
        (OperationState::Interrupted, _) => failure(
            "ABORTED",
            format!("{what} was interrupted: its client left or awcd stopped; run it again"),
        ),
        (OperationState::Failed, Some(spilled)) => {
            client.get(&format!("/v1/payloads/{}", spilled.id))?
        }
        (OperationState::Failed, None) if operation.payload.payload.is_null() => failure(
            "INTERNAL",
            format!(
                "{what} failed, and its error was larger than history.max_payload_bytes; see `awc events`"
            ),
        ),
        (OperationState::Failed, None) => Document(operation.payload.payload.to_string()),
    };
    Err(client::Error::from_failure(failure).into())
}

fn result(operation: &Operation) -> Vec<String> {
    let (action, target) = (&operation.action, &operation.target);
    let mut lines = vec![format!("The {action} of {target} succeeded.")];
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
            short_time(&operation.started_at),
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
