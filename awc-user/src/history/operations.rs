//! The operations under way. Each leaves events as it goes, and an entry in the index by which its
//! result can be picked up. The guard's drop ends one that nothing else has.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::SetOnce;

use super::{
    Kind, Record, Recorder,
    record::{clip, now},
};
use crate::tenant::TenantId;
use awc_text::Bytes;

const PROGRESS_EVERY_MS: u64 = 1000;

/// How far an operation has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Stage {
    Running,
    Succeeded,
    Failed,
    /// Its client left, or the daemon stopped, before it had a result.
    #[default]
    #[serde(other)]
    Interrupted,
}

/// The data of each of an operation's records.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Facts {
    pub state: Stage,
    pub target: String,
    pub started_at: u64,
    pub done_bytes: u64,
}

#[derive(Clone)]
pub(crate) struct Operations {
    recorder: Recorder,
    running: Arc<Mutex<BTreeMap<String, Arc<Running>>>>,
}

pub(crate) struct Running {
    id: String,
    pub tenant: TenantId,
    action: String,
    target: String,
    pub started_at: u64,
    done_bytes: AtomicU64,
    reported_at: AtomicU64,
    /// Its entry in the index, with all of its result.
    pub end: SetOnce<Record>,
}

/// The right to report on an operation.
pub(crate) struct Operation {
    running: Arc<Running>,
    operations: Operations,
    /// Whether its start found room in the queue.
    is_indexed: bool,
}

impl Operations {
    pub(crate) fn new(recorder: Recorder) -> Self {
        let running = Arc::default();
        Self { recorder, running }
    }

    pub(crate) fn begin(&self, tenant: TenantId, action: &str, target: &str) -> Operation {
        let id = format!("{:x}", self.recorder.inbox().queue.mark());
        let running = Arc::new(Running {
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
        let entry = self.announce(running.record(Kind::Progress, Stage::Running, "started"));
        Operation {
            is_indexed: self.recorder.record(entry).is_some(),
            running,
            operations: self.clone(),
        }
    }

    pub(crate) fn find(&self, id: &str) -> Option<Arc<Running>> {
        self.running.lock().get(id).cloned()
    }

    /// Oldest first.
    pub(crate) fn all(&self) -> Vec<Arc<Running>> {
        self.running.lock().values().cloned().collect()
    }

    /// Records an event, and returns the same for the index.
    fn announce(&self, event: Record) -> Record {
        let entry = Record {
            kind: Kind::Operation,
            ..event.clone()
        };
        self.recorder.record(event);
        entry
    }
}

impl Running {
    /// As its entry in the index would be now.
    pub(crate) fn entry(&self) -> Record {
        let so_far = || self.record(Kind::Operation, Stage::Running, "running");
        self.end.get().cloned().unwrap_or_else(so_far)
    }

    fn record(&self, kind: Kind, state: Stage, news: &str) -> Record {
        let message = format!("{}: {news}", self.target);
        let record = Record::new(self.tenant.as_str(), kind, &self.action, &message);
        Record {
            operation: Some(self.id.clone()),
            ..record.data(Facts {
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

    pub(crate) fn entry(&self) -> Record {
        self.running.entry()
    }

    /// Counts bytes as done. That makes an event once a second at most.
    pub(crate) fn advance(&self, bytes: u64) {
        let Self { running, .. } = self;
        let (done, now) = (running.done_bytes.fetch_add(bytes, Relaxed) + bytes, now());
        let if_due = |last: u64| (now.abs_diff(last) >= PROGRESS_EVERY_MS).then_some(now);
        if (running.reported_at.fetch_update(Relaxed, Relaxed, if_due)).is_ok() {
            let news = format!("{} done", Bytes(done));
            (self.operations.recorder).record(running.record(
                Kind::Progress,
                Stage::Running,
                &news,
            ));
        }
    }

    pub(crate) fn succeed(&self, result: &Value) {
        self.end(Kind::Result, Stage::Succeeded, "succeeded", result);
    }

    /// `failure` is the API's document for it.
    pub(crate) fn fail(&self, failure: &Value) {
        let message = failure["error"]["message"].as_str().unwrap_or("failed");
        self.end(Kind::Error, Stage::Failed, message, failure);
    }

    /// Only the first end counts. The index has it before the operation stops being listed.
    fn end(&self, kind: Kind, state: Stage, news: &str, payload: &Value) {
        let Self { running, .. } = self;
        if !running.end.initialized() {
            let event = running.record(kind, state, news).payload(payload);
            let (entry, recorder) = (self.operations.announce(event), &self.operations.recorder);
            // A start with no end would read as an interruption.
            if !self.is_indexed {
                recorder.record(entry.clone());
            } else if recorder.offer(entry.clone()).is_err() {
                let bare = Record {
                    payload: None,
                    ..entry.clone()
                };
                recorder.inbox().queue.append(bare);
            }
            drop(running.end.set(entry));
            self.operations.running.lock().remove(&running.id);
        }
    }
}

impl Drop for Operation {
    fn drop(&mut self) {
        self.end(Kind::Error, Stage::Interrupted, "interrupted", &json!(null));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_operation_that_began_in_the_index_ends_there_though_the_queue_is_full() {
        let recorder = Recorder::new(&crate::config::Config::load(None).unwrap().history);
        let operation =
            Operations::new(recorder.clone()).begin("t".parse().unwrap(), "export", "base");
        while recorder
            .offer(Record::new("t", Kind::Note, "note", ""))
            .is_ok()
        {}
        operation.succeed(&json!({"bytes": 1}));
        let last = recorder.inbox().queue.after(0).last().unwrap().clone();
        let facts: Facts = serde_json::from_str(&last.data).unwrap();
        assert_eq!(
            (last.kind, facts.state),
            (Kind::Operation, Stage::Succeeded)
        );
    }
}
