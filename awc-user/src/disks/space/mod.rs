//! Finds who holds a volume's space, for `awc space`. Nothing here runs until somebody asks, and
//! nothing here writes to a disk.
//!
//! ```text
//! survey ─► walks ─► walker ─► tree ─► largest     the directories
//!    └────► deleted ─► backing                     the deleted files that are still open
//! ```
//!
//! Whatever can wait for a disk runs on a thread of its own volume, and callers wait for that thread
//! only for a bounded time. So a hung volume does not keep the others from being reported.

mod backing;
mod deleted;
mod job;
mod largest;
mod layout;
mod queue;
mod root;
mod sizes;
mod survey;
mod tree;
mod usage;
mod walker;
mod walks;

use std::{
    collections::HashMap,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use awc_sys::{
    block::DeviceNumber,
    mounts::{Mount, MountTable},
};
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::{sync::watch, time::timeout};

pub(crate) use self::{deleted::Held, survey::Survey, tree::Measure};
use self::{
    deleted::{Search, Turns},
    job::Job,
    survey::Surveyor,
    walks::Walks,
};
use super::{containment::UpperDirectories, observe::Observer, pressure::Report};

/// An answer from a kept walk waits only this long for a new search for deleted files, as long as the
/// last search is younger than [`SEARCH_KEPT_FOR`].
const BRIEF_SEARCH_WAIT: Duration = Duration::from_millis(40);
const SEARCH_KEPT_FOR: Duration = Duration::from_secs(10);

pub(crate) struct Dependencies {
    pub observer: Option<Arc<Observer>>,
    pub report: watch::Receiver<Arc<Report>>,
    pub uppers: Arc<dyn UpperDirectories>,
}

impl Dependencies {
    fn watches(&self, device: DeviceNumber) -> bool {
        (self.report.borrow().volumes.iter()).any(|volume| volume.device == device)
    }
}

pub(crate) struct Question {
    pub asked: Instant,
    /// The directory to look beneath. It is absolute, and has no symlinks.
    pub path: Option<PathBuf>,
    /// How far back growth is counted.
    pub period: Duration,
    /// Whether only a walk that begins after `asked` will do.
    pub fresh: bool,
    /// How long after `asked` to stop waiting for walks.
    pub wait: Duration,
}

pub(crate) struct SpaceFinder {
    deps: Arc<Dependencies>,
    volumes: Mutex<HashMap<DeviceNumber, Arc<Walks>>>,
    search: Job<Search>,
    turns: Turns,
}

impl SpaceFinder {
    pub(crate) fn new(deps: Dependencies) -> Arc<Self> {
        Arc::new(Self {
            deps: Arc::new(deps),
            volumes: Mutex::default(),
            search: Job::default(),
            turns: Turns::default(),
        })
    }

    /// Surveys `volumes`, which are mounts of `table`, side by side.
    pub(crate) async fn survey(
        self: &Arc<Self>,
        table: &MountTable,
        volumes: &[&Mount],
        question: &Question,
    ) -> Vec<Survey> {
        let surveyor = |mount: &&Mount| Surveyor {
            finder: self,
            walks: self.walks_of(mount),
            table,
            question,
        };
        let surveyors = Vec::from_iter(volumes.iter().map(surveyor));
        let is_recent = |last: Arc<Search>| last.began.elapsed() < SEARCH_KEPT_FOR;
        let is_hurried = self.search.latest().is_some_and(is_recent)
            && surveyors.iter().any(Surveyor::answers_from_kept_walk);
        // If the first search is late, the survey has a note.
        let wait = if is_hurried {
            BRIEF_SEARCH_WAIT
        } else {
            question.wait / 2
        };
        drop(timeout(wait, self.search_after(question.asked)).await);
        join_all(surveyors.iter().map(Surveyor::survey)).await
    }

    fn walks_of(&self, mount: &Mount) -> Arc<Walks> {
        let mut volumes = self.volumes.lock();
        volumes.retain(|&device, walks| {
            self.deps.watches(device) && (device != mount.device || walks.mount == *mount)
        });
        let new = || Arc::new(Walks::new(mount.clone()));
        volumes.entry(mount.device).or_insert_with(new).clone()
    }

    /// Returns once a search for deleted files that began after `time` has ended.
    async fn search_after(self: &Arc<Self>, time: Instant) {
        let run = || self.clone().run_search();
        self.search.until(|last| last.began >= time, run).await;
    }

    async fn run_search(self: Arc<Self>) -> Search {
        Search::run(&self.deps, &self.turns).await
    }
}
