//! What a request leaves behind: an audit record if it is a mutation or is refused, and an event or
//! an operation if it changes something. Of a body only flags and a few names are kept, and of the
//! headers nothing, so that no secret can reach the trail.

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use axum::{
    body::{Body, to_bytes},
    extract::MatchedPath,
    http::{Method, StatusCode, Uri, request::Parts},
    response::{IntoResponse, Response},
};
use percent_encoding::percent_decode_str;
use serde_json::{Map, Value, json};

use super::{
    Admission,
    caller::Caller,
    error::ApiError,
    route::{Leaves, Route},
};
use crate::{
    history::{HOST, Kind, Operation, Record, Recorder, clip},
    tenant::TenantId,
};
use awc_protocol::OPERATOR;

/// How long an answer waits for its audit record to be durable. The disk may be hung.
const DURABLE_WAIT: Duration = Duration::from_millis(500);
const NAMES: [&str; 5] = ["snapshot", "name", "path", "cgroup", "to_tenant"];
/// A larger body is not a few flags and names.
const MAX_ASKED_BYTES: usize = 8 << 10;

pub(super) struct Trail {
    admission: Arc<Admission>,
    route: Route,
    caller: Caller,
    method: Method,
    uri: Uri,
    pattern: Option<MatchedPath>,
    acting_for: OnceLock<String>,
    asked: OnceLock<Map<String, Value>>,
    is_audited: AtomicBool,
}

impl Trail {
    pub(super) fn new(
        admission: &Arc<Admission>,
        route: &Route,
        caller: &Caller,
        head: &Parts,
    ) -> Self {
        Self {
            admission: admission.clone(),
            route: route.clone(),
            caller: caller.clone(),
            method: head.method.clone(),
            uri: head.uri.clone(),
            pattern: head.extensions.get().cloned(),
            acting_for: OnceLock::new(),
            asked: OnceLock::new(),
            is_audited: AtomicBool::new(false),
        }
    }

    pub(super) fn act_for(&self, tenant: Option<&String>) {
        let _ = tenant.map(|tenant| self.acting_for.set(tenant.clone()));
    }

    pub(super) fn note_body(&self, body: &[u8]) {
        let body = (body.len() <= MAX_ASKED_BYTES).then(|| serde_json::from_slice(body).ok());
        let mut asked: Map<_, _> = body.flatten().unwrap_or_default();
        asked.retain(|key, value| *value == true || (value.is_string() && NAMES.contains(&&**key)));
        let _ = self.asked.set(asked);
    }

    /// `None` unless the route's requests are operations.
    pub(super) fn begin(&self) -> Option<Operation> {
        let (running, action) = (&self.admission.running, &self.route.action);
        (self.route.terms.leaves == Leaves::Operation)
            .then(|| Some(running.begin(self.tenant()?, action, &self.subject())))?
    }

    /// For an answer that is an error, unless [`close`](Self::close) has had it.
    pub(super) fn fail(&self, response: &Response, operation: Option<&Operation>) {
        if let Some(error) = response.extensions().get::<ApiError>()
            && (!self.method.is_safe() || error.is_refusal())
        {
            self.audit(Some(error), operation);
        }
    }

    /// Records how a mutation ended, and passes its answer on once that is durable.
    pub(super) async fn close(
        &self,
        response: Response,
        operation: Option<&Operation>,
    ) -> Response {
        self.fail(&response, operation);
        let (head, body) = response.into_parts();
        let body = match to_bytes(body, usize::MAX).await {
            Ok(body) => body,
            Err(error) => return ApiError::internal(error).into_response(),
        };
        let document = || serde_json::from_slice(&body).unwrap_or_default();
        let recorder = &self.admission.recorder;
        if head.status.is_success() {
            self.audit(None, operation);
            operation.inspect(|operation| operation.succeed(&document()));
            if let (Leaves::Event, Some(tenant)) = (self.route.terms.leaves, self.tenant()) {
                let (action, subject) = (&self.route.action, self.subject());
                let event = Record::new(tenant.as_str(), Kind::State, action, &subject);
                recorder.record(event.payload(&document()));
            }
            recorder.settle(DURABLE_WAIT).await;
        } else {
            operation.inspect(|operation| operation.fail(&document()));
        }
        Response::from_parts(head, Body::from(body))
    }

    fn audit(&self, error: Option<&ApiError>, operation: Option<&Operation>) {
        if self.is_audited.swap(true, Relaxed) {
            return;
        }
        let tenant = self.tenant();
        let tenant = tenant.as_ref().map_or(OPERATOR, TenantId::as_str);
        let target = format!("{} {}", self.method, self.uri.path());
        let mut facts = facts(&self.caller.principal(), error);
        facts["target"] = clip(&target).into();
        // What was refused may not even be the route's own fields.
        facts["asked"] = json!(self.asked.get().filter(|_| error.is_none()));
        let (kind, message) = match error {
            Some(error) => (Kind::Refusal, &*error.problem().message),
            None => (Kind::Change, ""),
        };
        let record = Record::new(tenant, kind, &self.route.action, message).data(facts);
        self.admission.recorder.record(Record {
            operation: operation.map(|operation| operation.id().into()),
            ..record
        });
    }

    /// Only the operator can name another than its own.
    fn tenant(&self) -> Option<TenantId> {
        let in_path = self.parameters().find(|(name, _)| *name == "{tenant}");
        let in_path = in_path.map(|(_, value)| value);
        let named = (in_path.as_deref()).or(self.acting_for.get().map(String::as_str));
        self.caller.tenant(named).ok()
    }

    /// The workspace or snapshot that it is about.
    fn subject(&self) -> String {
        let in_path = self.parameters().next().map(|(_, value)| value);
        let in_body = || Some(self.asked.get()?.get("snapshot")?.as_str()?.into());
        in_path.or_else(in_body).unwrap_or_default()
    }

    fn parameters(&self) -> impl Iterator<Item = (&str, String)> {
        let pattern = self.pattern.as_ref().map_or("", MatchedPath::as_str);
        let segments = pattern.split('/').zip(self.uri.path().split('/'));
        let named = segments.filter(|(name, _)| name.starts_with('{'));
        named.map(|(name, value)| (name, percent_decode_str(value).decode_utf8_lossy().into()))
    }
}

/// Audits a connection that is turned away before it has asked for anything.
pub(super) fn turned_away(recorder: &Recorder, uid: Option<u32>, error: &ApiError) {
    let principal = uid.map_or_else(|| "unknown".into(), |uid| format!("uid:{uid}"));
    let record = Record::new(HOST, Kind::Refusal, "connect", &error.problem().message);
    recorder.record(record.data(facts(&principal, Some(error))));
}

fn facts(principal: &str, error: Option<&ApiError>) -> Value {
    let is_refused = error.is_some_and(ApiError::is_refusal);
    json!({
        "principal": principal,
        "decision": if is_refused { "refused" } else { "allowed" },
        "outcome": error.map_or("OK", |error| error.problem().code),
        "limit": error.and_then(|error| error.problem().limit),
    })
}

impl ApiError {
    /// Whether the daemon would not, as opposed to could not.
    fn is_refusal(&self) -> bool {
        self.problem().limit.is_some() || self.status() == StatusCode::FORBIDDEN
    }
}
