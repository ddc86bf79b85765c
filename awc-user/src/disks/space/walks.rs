//! The walks of one volume: runs them one at a time, ends one that takes too long, and keeps the latest.

use std::{
    io,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use awc_sys::{mounts::Mount, process::release_freed_memory};
use tokio::{
    sync::Mutex,
    time::{sleep, timeout},
};

use super::{
    SpaceFinder,
    job::{Job, on_thread},
    layout::Top,
    sizes::Sizes,
    tree::{Measure, Totals, Tree},
    usage::Usage,
    walker::{self, Progress},
};

const TIME_LIMIT: Duration = Duration::from_mins(10);
const CHECK_EVERY: Duration = Duration::from_millis(100);

/// What a walk covers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Plan {
    pub tops: Vec<Top>,
    /// How far back growth is counted.
    pub period: Duration,
}

pub(crate) struct Walk {
    pub(super) plan: Plan,
    pub(super) tree: Tree,
    pub began: Instant,
    pub duration: Duration,
    /// Why the walk left something out.
    pub gap: Option<String>,
    /// The volume's usage before the walk and after it.
    pub usage: Option<[Usage; 2]>,
    /// The size of the deleted files that were open just after the walk, if all were found.
    pub(super) held_bytes: Option<u64>,
}

impl Walk {
    pub(crate) fn totals(&self) -> Totals {
        self.tree.totals()
    }

    /// Every figure here is from the time of the walk, so that later writes cannot look unexplained.
    /// The lesser usage is taken, so that writes and deletions during the walk cannot either.
    pub(crate) fn unexplained_bytes(&self) -> Option<u64> {
        let [before, after] = self.usage.filter(|_| self.gap.is_none())?;
        let explained = self.totals()[Measure::Bytes].saturating_add(self.held_bytes?);
        Some((before.used_bytes.min(after.used_bytes)).saturating_sub(explained))
    }
}

pub(super) struct Walks {
    pub mount: Mount,
    pub usage: Job<(Instant, io::Result<Usage>)>,
    pub whole: Job<Walk>,
    /// The walk of one directory, for which the whole walk kept too little detail.
    pub part: Job<Walk>,
    turn: Mutex<()>,
    /// For how many milliseconds the walk that is under way has found nothing.
    stalled_ms: AtomicU64,
}

impl Walks {
    pub(super) fn new(mount: Mount) -> Self {
        Self {
            mount,
            usage: Job::default(),
            whole: Job::default(),
            part: Job::default(),
            turn: Mutex::default(),
            stalled_ms: AtomicU64::new(0),
        }
    }

    /// Returns once a walk has found nothing for `limit`.
    pub(super) async fn stalled_for(&self, limit: Duration) {
        while Duration::from_millis(self.stalled_ms.load(Relaxed)) < limit {
            sleep(CHECK_EVERY).await;
        }
    }

    pub(super) async fn run(self: Arc<Self>, finder: Arc<SpaceFinder>, plan: Plan) -> Walk {
        let _turn = self.turn.lock().await;
        let (began, progress) = (Instant::now(), Arc::<Progress>::default());
        let work = on_thread({
            let (mount, observer) = (self.mount.clone(), finder.deps.observer.clone());
            let (Plan { tops, period }, progress) = (plan.clone(), progress.clone());
            move || {
                let volume = mount.point.to_string_lossy();
                let growth = observer.and_then(|observer| observer.growth_within(&volume, period));
                let files = growth.unwrap_or_default().files;
                let sizes = Sizes::new(period, files, mount.filesystem == "btrfs");
                let before = Usage::of(&mount)?;
                let tree = walker::walk(&tops, &sizes, &progress)?;
                drop(sizes);
                release_freed_memory();
                Ok((tree, [before, Usage::of(&mount)?]))
            }
        });
        let (tree, usage) = match self.supervise(&finder, &progress, work).await {
            Ok((tree, usage)) => (tree, Some(usage)),
            Err(error) => {
                progress.stop(&format!("the directory could not be read: {error}"));
                (Tree::default(), None)
            }
        };
        let duration = began.elapsed();
        finder.search_after(Instant::now()).await;
        let search = finder.search.latest().filter(|search| search.is_complete);
        Walk {
            plan,
            tree,
            began,
            duration,
            gap: progress.gap.get().cloned(),
            usage,
            held_bytes: search.map(|search| search.on(self.mount.device).bytes),
        }
    }

    /// Waits for `work`. It stops a walk that is overdue, or that would keep an unmounted device busy.
    async fn supervise<T>(
        &self,
        finder: &SpaceFinder,
        progress: &Progress,
        work: impl Future<Output = T>,
    ) -> T {
        let (began, mut work) = (Instant::now(), pin!(work));
        let (mut entries, mut advanced) = (0, began);
        loop {
            if let Ok(outcome) = timeout(CHECK_EVERY, &mut work).await {
                self.stalled_ms.store(0, Relaxed);
                return outcome;
            }
            let found = progress.entries.load(Relaxed);
            if found != entries {
                (entries, advanced) = (found, Instant::now());
            }
            let stalled = advanced.elapsed().as_millis().try_into();
            self.stalled_ms.store(stalled.unwrap_or(u64::MAX), Relaxed);
            if began.elapsed() > TIME_LIMIT {
                progress.stop("the walk was stopped after 10 minutes");
            } else if !finder.deps.watches(self.mount.device) {
                progress.stop("the volume was unmounted");
            }
        }
    }
}
