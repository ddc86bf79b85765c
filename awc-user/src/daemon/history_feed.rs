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
    history::{Sight, Witness},
    service::{Host, readings},
};

/// How long a stop waits for `awc wait` and followers of events to be told of it.
const WAITERS_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub(super) struct HistoryFeed {
    host: Arc<Host>,
    /// The recorder of incidents, and the number of changes of level that it has seen.
    witness: Arc<Mutex<(Witness, u64)>>,
}

impl HistoryFeed {
    pub(super) fn start(host: Arc<Host>) -> Self {
        let (mut witness, sight) = (Witness::new(host.history.recorder.clone()), sight(&host));
        (host.history).count_from(readings::totals(&host, &sight.tenants));
        witness.look(&sight, &[]);
        let this = Self {
            witness: Arc::new(Mutex::new((witness, 0))),
            host,
        };
        tokio::spawn(this.clone().run());
        this
    }

    /// Ends the calls that are waiting, and records the tenants' last counters.
    pub(super) async fn stop(&self) {
        let Host {
            history, admission, ..
        } = &*self.host;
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
        self.look(true).await;
        history.recorder.settle(STOP_TIMEOUT).await;
    }

    async fn run(self) {
        let mut recent = self.host.transitions.clone();
        loop {
            recent.mark_unchanged();
            let pause = self.look(false).await;
            drop(timeout(pause, recent.changed()).await);
        }
    }

    /// Returns how long to wait before the next call.
    async fn look(&self, is_last: bool) -> Duration {
        let Self { host, witness } = self.clone();
        let look = move || {
            let (witness, seen) = &mut *witness.lock();
            let changes: Vec<_> = {
                let recent = host.transitions.borrow();
                let unseen = recent.count - std::mem::replace(seen, recent.count);
                let old = (recent.latest.len()).saturating_sub(unseen.try_into().unwrap_or(0));
                recent.latest.range(old..).cloned().collect()
            };
            let sight = sight(&host);
            let pause = witness.look(&sight, &changes);
            (host.history).roll_up(|| readings::totals(&host, &sight.tenants), is_last);
            pause
        };
        (spawn_blocking(look).await).unwrap_or(Duration::from_secs(1))
    }
}

fn sight(host: &Host) -> Sight {
    let cached = host.repository.status().cache.tenants;
    let report = host.report.borrow().clone();
    Sight {
        report,
        tenants: readings::tenants(host),
        evicted_bytes: cached.iter().map(|own| own.counters.evicted.bytes).sum(),
    }
}
