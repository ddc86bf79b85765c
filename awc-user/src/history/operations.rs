//! Tracks long operations, such as imports. Each records events as it runs, and its start and end
//! in the operation index, where a client can look up the result by id.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use awc_text::Bytes;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::SetOnce;

use super::{Kind, Record, Recorder, clip, now};
use crate::tenant::TenantId;

const PROGRESS_EVERY_MS: u64 = 1000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum OperationState {
    Running,
    Succeeded,
    Failed,
    /// The client left, or the daemon stopped, before the operation had a result.
    #[default]
    #[serde(other)]
    Interrupted,
}

/// The data of each of an operation's records.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct OperationData {
    pub state: OperationState,
    pub target: String,
    pub started_at: u64,
    pub done_bytes: u64,
}

#[derive(Clone)]
pub(crate) struct Operations {
    recorder: Recorder,
    running: Arc<Mutex<BTreeMap<String, Arc<RunningOperation>>>>,
}

pub(crate) struct RunningOperation {
    id: String,
    pub tenant: TenantId,
    action: String,
    target: String,
    pub started_at: u64,
    done_bytes: AtomicU64,
    reported_at: AtomicU64,
    /// The operation's last record for the index, with its whole result even if that is large.
    pub end: SetOnce<Record>,
}

/// The handle through which an operation reports. Dropping it early records an interruption.
pub(crate) struct Operation {
    running: Arc<RunningOperation>,
    operations: Operations,
    /// Whether the index record of the operation's start fitted in the queue.
    is_indexed: bool,
}

impl Operations {
    pub(crate) fn new(recorder: Recorder) -> Self {
        let running = Arc::default();
        Self { recorder, running }
    }

    pub(crate) fn begin(&self, tenant: TenantId, action: &str, target: &str) -> Operation {
        let id = format!("{:x}", self.recorder.lock().queue.next_seq());
        let running = Arc::new(RunningOperation {
            id: id.clone(),
            tenant,
            action: action.into(),
            target: clip(target).into(),
            started_at: now(),
            done_bytes: AtomicU64::new(0),
            reported_at: AtomicU64::new(now()),
            end: SetOnce::new(),
        });
        self.running.lock().insert(id, running.clone());
        let indexed =
            self.record_event(running.record(Kind::Progress, OperationState::Running, "started"));
        Operation {
            is_indexed: self.recorder.record(indexed).is_some(),
            running,
            operations: self.clone(),
        }
    }

    pub(crate) fn find(&self, id: &str) -> Option<Arc<RunningOperation>> {
        self.running.lock().get(id).cloned()
    }

    /// Returns the running operations, oldest first.
    pub(crate) fn all(&self) -> Vec<Arc<RunningOperation>> {
        self.running.lock().values().cloned().collect()
    }

    /// Records `event`, and returns a copy of it for the operation index.
    fn record_event(&self, event: Record) -> Record {
        self.recorder.record(event.clone());
        let kind = Kind::Operation;
        Record { kind, ..event }
    }
}

impl RunningOperation {
    /// Returns the operation's present state, as a record of the index.
    pub(crate) fn index_record(&self) -> Record {
        let so_far = || self.record(Kind::Operation, OperationState::Running, "running");
        self.end.get().cloned().unwrap_or_else(so_far)
    }

    fn record(&self, kind: Kind, state: OperationState, status: &str) -> Record {
        let message = format!("{}: {status}", self.target);
        let record = Record::new(self.tenant.as_str(), kind, &self.action, &message);
        Record {
            operation: Some(self.id.clone()),
            ..record.data(OperationData {
                state,
                target: self.target.clone(),
                started_at: self.started_at,
                done_bytes: self.done_bytes.load(Relaxed),
            })
        }
    }
}

impl Operation {
    pub(crate) fn id(&self) -> &str {
        &self.running.id
    }

    pub(crate) fn index_record(&self) -> Record {
        self.running.index_record()
    }

    /// Counts `bytes` as done, and records a progress event at most once a second.
    pub(crate) fn advance(&self, bytes: u64) {
        let running = &self.running;
        let (done, now) = (running.done_bytes.fetch_add(bytes, Relaxed) + bytes, now());
        let if_due = |last: u64| (now.abs_diff(last) >= PROGRESS_EVERY_MS).then_some(now);
        if (running.reported_at.fetch_update(Relaxed, Relaxed, if_due)).is_ok() {
            let status = format!("{} done", Bytes(done));
            let event = running.record(Kind::Progress, OperationState::Running, &status);
            self.operations.recorder.record(event);
        }
    }

    pub(crate) fn succeed(&self, result: &Value) {
        self.end(Kind::Result, OperationState::Succeeded, "succeeded", result);
    }

    /// `failure` is the error document that the API returns.
    pub(crate) fn fail(&self, failure: &Value) {
        let message = failure["error"]["message"].as_str().unwrap_or("failed");
        self.end(Kind::Error, OperationState::Failed, message, failure);
    }

    /// Only the first call has an effect. The index gets the end before the operation leaves the
    /// running list, so a lookup always finds it.
    fn end(&self, kind: Kind, state: OperationState, status: &str, payload: &Value) {
        let running = &self.running;
        if !running.end.initialized() {
            let event = running.record(kind, state, status).payload(payload);
            let indexed = self.operations.record_event(event);
            let recorder = &self.operations.recorder;
            // A start with no end would read as an interruption, so if the start is in the index,
            // the end is queued even when the queue is full, without its payload.
            if !self.is_indexed {
                recorder.record(indexed.clone());
            } else if recorder.try_record(indexed.clone()).is_err() {
                let mut bare = indexed.clone();
                bare.payload = None;
                recorder.lock().queue.append(bare);
            }
            // This fails only if another thread ended the operation first.
            drop(running.end.set(indexed));
            self.operations.running.lock().remove(&running.id);
        }
    }
}

impl Drop for Operation {
    fn drop(&mut self) {
        let state = OperationState::Interrupted;
        self.end(Kind::Error, state, "interrupted", &json!(null));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_operation_that_began_in_the_index_ends_there_though_the_queue_is_full() {
        let recorder = Recorder::new(&crate::config::Config::load(None).unwrap().history);
        let operations = Operations::new(recorder.clone());
        let operation = operations.begin("t".parse().unwrap(), "export", "base");
        let note = Record::new("t", Kind::Note, "note", "");
        while recorder.try_record(note.clone()).is_ok() {}
        operation.succeed(&json!({"bytes": 1}));
        let last = recorder.lock().queue.after(0).last().unwrap().clone();
        let OperationData { state, .. } = serde_json::from_str(&last.data).unwrap();
        assert_eq!(last.kind, Kind::Operation);
        assert_eq!(state, OperationState::Succeeded);
    }
}
