//! The task that shows the witness each change of level, and rolls up the tenants' counters. While
//! all is calm it wakes once a minute.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    task::spawn_blocking,
    time::{sleep, timeout},
};

use super::LAST_WRITES;
use crate::{
    api::{Host, history::readings},
    history::{Sight, Witness},
};

/// How long a stop gives the clients that wait, to be told.
const FAREWELL: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub(super) struct Evidence {
    host: Arc<Host>,
    /// With the number of changes of level that it has seen.
    witness: Arc<Mutex<(Witness, u64)>>,
}

impl Evidence {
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

    /// Ends every wait, and saves what is known.
    pub(super) async fn stop(&self) {
        let Host {
            history, admission, ..
        } = &*self.host;
        let _ = history.stopping.set(());
        let told = async {
            while admission.has_waiters() {
                sleep(Duration::from_millis(10)).await;
            }
        };
        if timeout(FAREWELL, told).await.is_err() {
            tracing::warn!("some clients are still waiting, and are cut off");
        }
        self.look(true).await;
        history.recorder.settle(LAST_WRITES).await;
    }

    async fn run(self) {
        let mut journal = self.host.journal.clone();
        loop {
            journal.mark_unchanged();
            let pause = self.look(false).await;
            drop(timeout(pause, journal.changed()).await);
        }
    }

    async fn look(&self, is_last: bool) -> Duration {
        let Self { host, witness } = self.clone();
        let look = move || {
            let (witness, seen) = &mut *witness.lock();
            let changes: Vec<_> = {
                let journal = host.journal.borrow();
                let unseen = journal.count - std::mem::replace(seen, journal.count);
                let old = (journal.latest.len()).saturating_sub(unseen.try_into().unwrap_or(0));
                journal.latest.range(old..).cloned().collect()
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
