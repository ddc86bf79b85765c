//! Records a call: in the audit trail if it is a change or is refused, and in its tenant's events if
//! its rules say so. Of a call's arguments only flags and a few names are kept, so that no secret can
//! reach the audit trail.

use std::time::Duration;

use awc_protocol::OPERATOR;
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::{
    history::{HOST, Kind, Operation, Record, Recorder, clip},
    service::{
        caller::Caller,
        error::Error,
        rules::{Records, Rules},
    },
    tenant::TenantId,
};

/// How long a result waits for its audit record to be durable. The disk may be hung.
const DURABLE_WAIT: Duration = Duration::from_millis(500);
/// The arguments whose text is audited.
const NAMES: [&str; 6] = ["snapshot", "name", "path", "cgroup", "to_tenant", "user"];
/// Arguments that are larger than this as JSON are not audited.
const MAX_ARGUMENT_BYTES: usize = 8 << 10;

/// What a change is about, as its records show it.
#[derive(Default)]
pub(crate) struct Subject {
    /// The workspace, snapshot or tenant.
    pub(super) name: String,
    /// The tenant that the records go to, if the caller is the operator.
    pub(super) tenant: Option<String>,
    arguments: Map<String, Value>,
}

impl Subject {
    pub(in crate::service) fn named(name: &str) -> Self {
        let name = clip(name).into();
        Self {
            name,
            ..Self::default()
        }
    }

    pub(in crate::service) fn tenant(name: &str) -> Self {
        let tenant = Some(name.into());
        Self {
            tenant,
            ..Self::named(name)
        }
    }

    /// Adds the flags that are set in `arguments`, and those of its fields that are in [`NAMES`].
    pub(in crate::service) fn with(mut self, arguments: &impl Serialize) -> Self {
        // Writing fails at the end of the buffer, so large arguments are never copied.
        let buffer = &mut [0; MAX_ARGUMENT_BYTES][..];
        if serde_json::to_writer(buffer, arguments).is_ok()
            && let Value::Object(mut fields) = json!(arguments)
        {
            fields.retain(|key, value| {
                *value == true || value.is_string() && NAMES.contains(&&**key)
            });
            self.arguments = fields;
        }
        self
    }
}

/// Writes the audit record of one call.
pub(super) struct Auditor {
    recorder: Recorder,
    caller: Caller,
    origin: String,
}

impl Auditor {
    pub(super) fn new(recorder: Recorder, caller: Caller, origin: &str) -> Self {
        Self {
            recorder,
            caller,
            origin: clip(origin).into(),
        }
    }

    /// Audits a change that failed, or any call that was refused.
    pub(super) fn failure(
        &self,
        rules: &Rules,
        tenant: Option<&str>,
        error: &Error,
        operation: Option<&Operation>,
    ) {
        if rules.is_change() || error.is_refusal() {
            self.audit(rules, tenant, Err(error), operation);
        }
    }

    /// Records how a change ended. After a success it waits until the audit record is durable.
    pub(super) async fn end(
        &self,
        rules: &Rules,
        subject: &Subject,
        result: Result<Value, &Error>,
        operation: Option<&Operation>,
    ) {
        let tenant = subject.tenant.as_deref();
        let document = match result {
            Ok(document) => document,
            Err(error) => {
                self.failure(rules, tenant, error, operation);
                operation.inspect(|operation| operation.fail(&error.to_json()));
                return;
            }
        };
        // The audit record wakes the history's writer. The event is queued first, or it could wait
        // for a later batch.
        if let (Records::Event, Ok(tenant)) = (rules.records, self.caller.tenant(tenant)) {
            let event = Record::new(tenant.as_str(), Kind::State, rules.action, &subject.name);
            self.recorder.record(event.payload(&document));
        }
        let audited = self.audit(rules, tenant, Ok(&subject.arguments), operation);
        operation.inspect(|operation| operation.succeed(&document));
        match (rules.records, audited) {
            (Records::Event, Some(seq)) => self.recorder.wait_for_audit(seq, DURABLE_WAIT).await,
            // A note or an operation's result is stored nowhere but in the events.
            _ => self.recorder.flush(DURABLE_WAIT).await,
        };
    }

    /// Returns the record's sequence number, unless the queue is full.
    fn audit(
        &self,
        rules: &Rules,
        tenant: Option<&str>,
        result: Result<&Map<String, Value>, &Error>,
        operation: Option<&Operation>,
    ) -> Option<u64> {
        let tenant = self.caller.tenant(tenant).ok();
        let tenant = tenant.as_ref().map_or(OPERATOR, TenantId::as_str);
        let mut facts = facts(&self.caller.principal(), result.err());
        (facts["target"], facts["asked"]) = (json!(self.origin), json!(result.ok()));
        let (kind, message) = match result {
            Ok(_) => (Kind::Change, ""),
            Err(error) => (Kind::Refusal, &*error.problem().message),
        };
        self.recorder.record(Record {
            operation: operation.map(|operation| operation.id().into()),
            ..Record::new(tenant, kind, rules.action, message).data(facts)
        })
    }
}

/// Audits a connection that is refused before it has made a call.
pub(crate) fn audit_refused_connection(recorder: &Recorder, uid: Option<u32>, error: &Error) {
    let principal = uid.map_or_else(|| "unknown".into(), |uid| format!("uid:{uid}"));
    let record = Record::new(HOST, Kind::Refusal, "connect", &error.problem().message);
    recorder.record(record.data(facts(&principal, Some(error))));
}

fn facts(principal: &str, error: Option<&Error>) -> Value {
    let is_refused = error.is_some_and(Error::is_refusal);
    json!({
        "principal": principal,
        "decision": if is_refused { "refused" } else { "allowed" },
        "outcome": error.map_or("OK", |error| error.problem().code),
        "limit": error.and_then(|error| error.problem().limit),
    })
}
