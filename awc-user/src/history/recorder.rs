//! The handle through which anything is recorded. No call does I/O or waits for one that does.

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

/// How long a routine record waits for others to share its commit. Readers see it meanwhile.
const BATCH_WAIT: Duration = Duration::from_millis(200);

#[derive(Clone)]
pub(crate) struct Recorder(Arc<Shared>);

struct Shared {
    settings: Settings,
    began: u64,
    inbox: Mutex<Inbox>,
    wake: Condvar,
    /// The place up to which the scribe has done what it can.
    settled: watch::Sender<u64>,
}

#[derive(Default)]
pub(super) struct Inbox {
    pub queue: Queue,
    /// Since the start.
    pub lost: u64,
    /// When the scribe is next needed.
    due: Option<Instant>,
    /// By tenant. `None` hears of all.
    followers: HashMap<Option<String>, watch::Sender<()>>,
}

/// Something that the daemon did to a tenant, or in a dry run would have done.
pub(crate) struct Containment<'a> {
    pub tenant: &'a str,
    pub action: &'a str,
    pub volume: Option<&'a str>,
    /// The tenant reads it, so it names no other.
    pub message: &'a str,
    pub dry_run: bool,
}

/// Hears of the events of some tenants.
pub(crate) struct Bell(Vec<watch::Receiver<()>>);

impl Bell {
    /// Returns once there has been one since the last call.
    pub(crate) async fn rung(&mut self) {
        drop(select_all(self.0.iter_mut().map(|bell| bell.changed().boxed())).await);
    }
}

impl Recorder {
    pub(crate) fn new(settings: &Settings) -> Self {
        Self(Arc::new(Shared {
            settings: settings.clone(),
            began: Queue::default().mark(),
            inbox: Mutex::default(),
            wake: Condvar::new(),
            settled: watch::Sender::new(0),
        }))
    }

    /// Its place, unless there was no room. It is then counted, and its stream will show a gap.
    pub(crate) fn record(&self, record: Record) -> Option<u64> {
        let lost = match self.offer(record) {
            Ok(seq) => return Some(seq),
            Err(lost) => lost,
        };
        let mut inbox = self.inbox();
        inbox.queue.gaps.add(&lost);
        inbox.lost += 1;
        self.call(&mut inbox, BATCH_WAIT);
        None
    }

    /// Makes an event, which is also part of the incident on its volume, and an audit record.
    pub(crate) fn containment(&self, done: Containment<'_>) {
        let record = |kind| Record::new(done.tenant, kind, done.action, done.message);
        let facts = json!({"volume": done.volume, "dry_run": done.dry_run});
        self.record(record(Kind::Containment).data(facts));
        self.record(record(Kind::Intervention).data(json!({
            "principal": "awcd",
            "decision": "contained",
            "outcome": if done.dry_run { "DRY_RUN" } else { "OK" },
            "target": done.volume,
        })));
    }

    /// Like [`record`](Self::record), for a caller that can keep the record and try again.
    pub(crate) fn offer(&self, mut record: Record) -> Result<u64, Box<Record>> {
        let Settings {
            max_queued_bytes: room,
            max_payload_bytes,
            spill,
            ..
        } = self.settings();
        let most = match spill.threshold_bytes {
            Some(_) => room / 4,
            None => *max_payload_bytes,
        };
        let is_too_large = record.payload_bytes > most;
        record.payload.take_if(|_| is_too_large);
        let (kind, tenant) = (record.kind, record.tenant.clone());
        let lane = Lane::of(kind);

        let mut inbox = self.inbox();
        let seq = inbox.queue.push(record, *room)?;
        // Refusals never hurry a commit, so that a flood of them costs a bounded rate of writes.
        let is_filling = lane == Lane::Events && inbox.queue.bytes(lane) > room / 8;
        match kind.is_evidence() || is_filling {
            true => self.call(&mut inbox, Duration::ZERO),
            false => self.call(&mut inbox, BATCH_WAIT),
        }
        if Kind::EVENTS.contains(&kind) {
            inbox.ring(Some(tenant));
        }
        Ok(seq)
    }

    /// Waits for all that has been recorded to be stored or set aside, as far as the disk allows.
    /// False if that takes too long.
    pub(crate) async fn settle(&self, patience: Duration) -> bool {
        let seq = {
            let mut inbox = self.inbox();
            self.call(&mut inbox, Duration::ZERO);
            inbox.queue.mark()
        };
        let mut settled = self.0.settled.subscribe();
        (timeout(patience, settled.wait_for(|&settled| settled >= seq)).await).is_ok()
    }

    /// `None` is every tenant.
    pub(crate) fn bell(&self, tenants: Option<&[String]>) -> Bell {
        let followers = &mut self.inbox().followers;
        followers.retain(|_, bell| !bell.is_closed());
        let names = match tenants {
            Some(tenants) => tenants.iter().cloned().map(Some).collect(),
            None => vec![None],
        };
        let subscribe = |name| followers.entry(name).or_default().subscribe();
        Bell(names.into_iter().map(subscribe).collect())
    }

    pub(super) fn settings(&self) -> &Settings {
        &self.0.settings
    }

    /// A place before every record of this run.
    pub(super) fn began(&self) -> u64 {
        self.0.began
    }

    pub(super) fn inbox(&self) -> MutexGuard<'_, Inbox> {
        self.0.inbox.lock()
    }

    /// For the scribe: sleeps until it is called, or for `at_most`.
    pub(super) fn wait(&self, at_most: Duration) {
        let (mut inbox, latest) = (self.inbox(), Instant::now() + at_most);
        loop {
            let until = inbox.due.map_or(latest, |due| due.min(latest));
            if Instant::now() >= until {
                break;
            }
            self.0.wake.wait_until(&mut inbox, until);
        }
        inbox.due = None;
    }

    /// For the scribe. Once the databases take records again, the gaps can be told.
    pub(super) fn report(&self, settled: u64, is_stored: bool) {
        self.0.settled.send_replace(settled);
        let mut inbox = self.inbox();
        if is_stored && inbox.queue.close_gaps() {
            self.call(&mut inbox, BATCH_WAIT);
            (inbox.followers.values()).for_each(|bell| bell.send_replace(()));
        }
    }

    fn call(&self, inbox: &mut Inbox, within: Duration) {
        let wanted = Instant::now() + within;
        if inbox.due.is_none_or(|due| wanted < due) {
            inbox.due = Some(wanted);
            self.0.wake.notify_one();
        }
    }
}

impl Inbox {
    fn ring(&self, tenant: Option<String>) {
        let bells = [tenant, None].map(|name| self.followers.get(&name));
        (bells.into_iter().flatten()).for_each(|bell| bell.send_replace(()));
    }
}
