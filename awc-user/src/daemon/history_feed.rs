//! The task that feeds the history: it records the evidence of incidents, and rolls up the tenants'
//! counters. While every volume is at `NORMAL` it wakes once a minute.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    task::spawn_blocking,
    time::{sleep, timeout},
};

use super::STOP_TIMEOUT;
use crate::{
    disks::incidents::{HostSample, IncidentTracker},
    service::{Host, usage_totals},
};

/// How long a stop waits for `awc wait` and followers of events to be told of it.
const WAITERS_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub(super) struct HistoryFeed {
    host: Arc<Host>,
    /// The recorder of incidents, and the number of changes of level that it has seen.
    tracker: Arc<Mutex<(IncidentTracker, u64)>>,
}

impl HistoryFeed {
    pub(super) fn start(host: Arc<Host>) -> Self {
        let mut tracker = IncidentTracker::new(host.history.recorder.clone());
        let sample = sample(&host);
        (host.history).set_usage_baseline(usage_totals::totals(&host, &sample.tenants));
        tracker.observe(&sample, &[]);
        let this = Self {
            tracker: Arc::new(Mutex::new((tracker, 0))),
            host,
        };
        tokio::spawn(this.clone().run());
        this
    }

    /// Ends the calls that are waiting, and records the tenants' last counters.
    pub(super) async fn stop(&self) {
        let (history, admission) = (&self.host.history, &self.host.admission);
        // Setting fails only if it is set already.
        let _ = history.stopping.set(());
        let told = async {
            while admission.has_waiters() {
                sleep(Duration::from_millis(10)).await;
            }
        };
        if timeout(WAITERS_TIMEOUT, told).await.is_err() {
            tracing::warn!("some clients are still waiting, and are cut off");
        }
        self.feed(true).await;
        history.recorder.flush(STOP_TIMEOUT).await;
    }

    async fn run(self) {
        let mut recent = self.host.transitions.clone();
        loop {
            recent.mark_unchanged();
            let pause = self.feed(false).await;
            drop(timeout(pause, recent.changed()).await);
        }
    }

    /// Returns how long to wait before the next call.
    async fn feed(&self, is_last: bool) -> Duration {
        let Self { host, tracker } = self.clone();
        let feed = move || {
            let (tracker, seen) = &mut *tracker.lock();
            let changes: Vec<_> = {
                let recent = host.transitions.borrow();
                let unseen = recent.count - std::mem::replace(seen, recent.count);
                let old = (recent.latest.len()).saturating_sub(unseen.try_into().unwrap_or(0));
                recent.latest.range(old..).cloned().collect()
            };
            let sample = sample(&host);
            let pause = tracker.observe(&sample, &changes);
            (host.history).roll_up(|| usage_totals::totals(&host, &sample.tenants), is_last);
            pause
        };
        (spawn_blocking(feed).await).unwrap_or(Duration::from_secs(1))
    }
}

fn sample(host: &Host) -> HostSample {
    let cached = host.repository.status().cache.tenants;
    let report = host.report.borrow().clone();
    let blames = host.blames.borrow().clone();
    HostSample {
        report,
        blames,
        growth_measured: usage_totals::volumes_with_growth(host),
        tenants: usage_totals::tenants(host),
        evicted_bytes: cached.iter().map(|own| own.counters.evicted.bytes).sum(),
    }
}
