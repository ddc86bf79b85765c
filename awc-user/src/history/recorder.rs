//! The handle through which the daemon adds records to the history. Adding a record only queues it,
//! so it does no I/O and never waits for the disk.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::{FutureExt, future::select_all};
use parking_lot::{Condvar, Mutex, MutexGuard};
use serde_json::json;
use tokio::{sync::watch, time::timeout};

use super::{
    Kind, Record, Settings,
    queue::{Lane, Queue},
};
use crate::names::Names;

/// How long a routine record waits for others to share its commit. Readers see it meanwhile.
const BATCH_WAIT: Duration = Duration::from_millis(200);

#[derive(Clone)]
pub(crate) struct Recorder(Arc<Shared>, Names);

struct Shared {
    settings: Settings,
    began: u64,
    state: Mutex<QueueState>,
    wake: Condvar,
    /// The writer has stored or set aside the records up to this sequence number, or failed to.
    settled: watch::Sender<u64>,
    /// Like `settled`, for the audit trail alone, which the writer stores before the events.
    audit_settled: watch::Sender<u64>,
}

#[derive(Default)]
pub(super) struct QueueState {
    pub queue: Queue,
    /// Records that found the queue full since the daemon started.
    pub lost: u64,
    /// When the writer must next wake.
    due: Option<Instant>,
    /// Wakes the clients that follow a tenant's events. Those under `None` follow every tenant.
    followers: HashMap<Option<String>, watch::Sender<()>>,
}

/// Something that the daemon did to a tenant, or in a dry run would have done.
pub(crate) struct Containment<'a> {
    pub tenant: &'a str,
    pub action: &'a str,
    pub volume: Option<&'a str>,
    /// The workspace's name, if the action concerns only that workspace.
    pub workspace: Option<&'a str>,
    /// The tenant can read this message, so it must not name another tenant.
    pub message: &'a str,
    pub dry_run: bool,
}

/// A subscription to the events of some tenants.
pub(crate) struct Subscription(Vec<watch::Receiver<()>>);

impl Subscription {
    /// Waits until there has been an event since the last call.
    pub(crate) async fn next_event(&mut self) {
        // `changed` cannot fail while the recorder exists: it keeps every sender with a receiver.
        drop(select_all(self.0.iter_mut().map(|one| one.changed().boxed())).await);
    }
}

impl Recorder {
    pub(crate) fn new(settings: &Settings) -> Self {
        Self(
            Arc::new(Shared {
                settings: settings.clone(),
                began: Queue::default().next_seq(),
                state: Mutex::default(),
                wake: Condvar::new(),
                settled: watch::Sender::new(0),
                audit_settled: watch::Sender::new(0),
            }),
            Names::default(),
        )
    }

    /// Stores its tenant's names in each record of an incident or of containment, so that the names
    /// last for as long as the record does.
    pub(crate) fn with_names(self, names: Names) -> Self {
        Self(self.0, names)
    }

    /// Queues a record and returns its sequence number. If the queue is full, the record is counted
    /// as lost, and its stream will show a gap.
    pub(crate) fn record(&self, mut record: Record) -> Option<u64> {
        if matches!(record.kind, Kind::Incident | Kind::Containment)
            && let Some(names) = self.1.of_tenant(&record.tenant)
        {
            record.add_names(&names);
        }
        let lost = match self.try_record(record) {
            Ok(seq) => return Some(seq),
            Err(lost) => lost,
        };
        let mut state = self.lock();
        state.queue.gaps.add(&lost);
        state.lost += 1;
        self.wake_writer(&mut state, BATCH_WAIT);
        None
    }

    /// Records a containment action as an event, which incidents include, and in the audit trail.
    pub(crate) fn containment(&self, done: Containment<'_>) {
        let record = |kind| Record::new(done.tenant, kind, done.action, done.message);
        let mut data = json!({"volume": done.volume, "dry_run": done.dry_run});
        if let Some(workspace) = done.workspace {
            data["workspace"] = workspace.into();
        }
        self.record(record(Kind::Containment).data(data));
        self.record(record(Kind::Intervention).data(json!({
            "principal": "awcd",
            "decision": "contained",
            "outcome": if done.dry_run { "DRY_RUN" } else { "OK" },
            "target": done.volume,
        })));
    }

    /// Like [`record`](Self::record), but a full queue returns the record and counts no loss.
    pub(crate) fn try_record(&self, mut record: Record) -> Result<u64, Box<Record>> {
        let settings = self.settings();
        let room = settings.max_queued_bytes;
        let most = match settings.spill.threshold_bytes {
            Some(_) => room / 4,
            None => settings.max_payload_bytes,
        };
        record.payload.take_if(|_| record.payload_bytes > most);
        let (kind, tenant) = (record.kind, record.tenant.clone());
        let lane = Lane::of(kind);

        let mut state = self.lock();
        let seq = state.queue.push(record, room)?;
        // Refusals never hurry a commit, so that a flood of them costs a bounded rate of writes.
        let is_filling = lane == Lane::Events && state.queue.bytes(lane) > room / 8;
        match kind.is_priority() || is_filling {
            true => self.wake_writer(&mut state, Duration::ZERO),
            false => self.wake_writer(&mut state, BATCH_WAIT),
        }
        if Kind::EVENTS.contains(&kind) {
            let senders = [Some(tenant), None].map(|name| state.followers.get(&name));
            for sender in senders.into_iter().flatten() {
                sender.send_replace(());
            }
        }
        Ok(seq)
    }

    /// Waits until the writer has tried to store or set aside every record so far. Returns false if
    /// that takes longer than `limit`.
    pub(crate) async fn flush(&self, limit: Duration) -> bool {
        let seq = {
            let mut state = self.lock();
            self.wake_writer(&mut state, Duration::ZERO);
            state.queue.next_seq()
        };
        reaches(&self.0.settled, seq, limit).await
    }

    /// Like [`flush`](Self::flush), but waits only for the audit trail, up to the record of a change.
    pub(crate) async fn wait_for_audit(&self, seq: u64, limit: Duration) -> bool {
        reaches(&self.0.audit_settled, seq, limit).await
    }

    /// Subscribes to the events of `tenants`, or of every tenant if that is `None`.
    pub(crate) fn subscribe(&self, tenants: Option<&[String]>) -> Subscription {
        let followers = &mut self.lock().followers;
        followers.retain(|_, sender| !sender.is_closed());
        let names = match tenants {
            Some(tenants) => tenants.iter().cloned().map(Some).collect(),
            None => vec![None],
        };
        let subscribe = |name| followers.entry(name).or_default().subscribe();
        Subscription(names.into_iter().map(subscribe).collect())
    }

    pub(super) fn settings(&self) -> &Settings {
        &self.0.settings
    }

    /// Returns a sequence number below that of every record of this run of the daemon.
    pub(super) fn began(&self) -> u64 {
        self.0.began
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, QueueState> {
        self.0.state.lock()
    }

    /// Puts the writer to sleep until queued records are due, or for `at_most`.
    pub(super) fn wait_for_work(&self, at_most: Duration) {
        let (mut state, latest) = (self.lock(), Instant::now() + at_most);
        loop {
            let until = state.due.map_or(latest, |due| due.min(latest));
            if Instant::now() >= until {
                break;
            }
            self.0.wake.wait_until(&mut state, until);
        }
        state.due = None;
    }

    /// Publishes the writer's progress in the audit trail.
    pub(super) fn finish_audit(&self, settled: u64) {
        self.0.audit_settled.send_replace(settled);
    }

    /// Publishes the writer's progress, and queues the gap records once the databases work again.
    pub(super) fn finish_round(&self, settled: u64, is_stored: bool) {
        self.finish_audit(settled);
        self.0.settled.send_replace(settled);
        let mut state = self.lock();
        if is_stored && state.queue.queue_gaps() {
            self.wake_writer(&mut state, BATCH_WAIT);
            (state.followers.values()).for_each(|sender| sender.send_replace(()));
        }
    }

    fn wake_writer(&self, state: &mut QueueState, within: Duration) {
        let wanted = Instant::now() + within;
        if state.due.is_none_or(|due| wanted < due) {
            state.due = Some(wanted);
            self.0.wake.notify_one();
        }
    }
}

async fn reaches(progress: &watch::Sender<u64>, seq: u64, limit: Duration) -> bool {
    let mut progress = progress.subscribe();
    (timeout(limit, progress.wait_for(|&settled| settled >= seq)).await).is_ok()
}
