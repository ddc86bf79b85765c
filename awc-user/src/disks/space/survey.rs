//! Answers one question about one volume: decides whether the kept walk will do, and how long to wait
//! for a new one.

use std::{
    cmp::Reverse,
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use awc_sys::mounts::MountTable;
use tokio::time::{timeout, timeout_at};

use super::{
    Held, Question, SpaceFinder,
    job::{Job, on_thread},
    largest::{self, Directory},
    layout::{self, Top},
    tree::Measure,
    usage::Usage,
    walks::{Plan, Walk, Walks},
};

const STATVFS_WAIT: Duration = Duration::from_secs(2);
/// A walk of this many inodes takes some milliseconds, so it is repeated for each question.
const SMALL_WALK: u64 = 20_000;
const SMALL_WALK_WAIT: Duration = Duration::from_secs(1);
/// A rename does not change a volume's usage, so a walk of this age is repeated in any case.
const MAX_AGE: Duration = Duration::from_mins(1);
/// A caller stops waiting for a walk that has found nothing for this long, or for the second of these
/// if the caller asked for a fresh walk.
const STALL_LIMITS: [Duration; 2] = [Duration::from_secs(5), Duration::from_mins(1)];

/// What is known of who holds one volume's space.
#[derive(Default)]
pub(crate) struct Survey {
    /// `None` if the filesystem did not answer.
    pub usage: Option<Usage>,
    pub walk: Option<Arc<Walk>>,
    pub is_walking: bool,
    /// Each directory, and whether another mount covers it.
    pub directories: Vec<(Directory, bool)>,
    /// Whether the growth of `directories` is for the period that was asked for.
    pub has_growth: bool,
    pub held: Held,
    pub notes: Vec<String>,
}

pub(super) struct Surveyor<'a> {
    pub finder: &'a Arc<SpaceFinder>,
    pub walks: Arc<Walks>,
    pub table: &'a MountTable,
    pub question: &'a Question,
}

impl Surveyor<'_> {
    pub(super) async fn survey(&self) -> Survey {
        let mut survey = Survey::default();
        let mount = &self.walks.mount;
        match self.usage_after(self.question.asked).await {
            Err(problem) => survey.notes.push(problem),
            Ok(usage) if layout::can_be_walked(mount) => {
                self.add_directories(usage, &mut survey).await;
                let later = self.usage_after(Instant::now()).await;
                survey.usage = Some(later.unwrap_or(usage));
            }
            Ok(usage) => {
                survey.usage = Some(usage);
                let note = format!("{} is not a local filesystem", mount.filesystem);
                (survey.notes).push(format!("the volume is not walked, because {note}"));
            }
        }
        survey.is_walking = self.walks.whole.is_running() || self.walks.part.is_running();
        let search = self.finder.search.latest();
        if !search.as_ref().is_some_and(|search| search.is_complete) {
            let note = "the search for deleted files did not reach every process in time";
            survey.notes.push(note.into());
        }
        survey.held = (search.map(|search| search.on(mount.device))).unwrap_or_default();
        survey
    }

    pub(super) fn answers_from_kept_walk(&self) -> bool {
        let is_large = |kept: Arc<Walk>| !is_small(&kept);
        !self.question.fresh && self.walks.whole.latest().is_some_and(is_large)
    }

    async fn usage_after(&self, time: Instant) -> Result<Usage, String> {
        let read = || {
            let mount = self.walks.mount.clone();
            async { (Instant::now(), on_thread(move || Usage::of(&mount)).await) }
        };
        let reading = self.walks.usage.until(|(began, _)| *began >= time, read);
        let answered = timeout(STATVFS_WAIT, reading).await.ok();
        let cause = match answered.and(self.walks.usage.latest()).as_deref() {
            Some((_, Ok(usage))) => return Ok(*usage),
            Some((_, Err(error))) => error.to_string(),
            None => "the filesystem does not answer".into(),
        };
        Err(format!(
            "the volume is not walked, and its usage is the last known: {cause}"
        ))
    }

    async fn add_directories(&self, usage: Usage, survey: &mut Survey) {
        let plan = |tops| Plan {
            tops,
            period: self.question.period,
        };
        let whole = plan(layout::tops(self.table, &self.walks.mount));
        if (whole.tops.iter()).all(|top| top.inner_path != Path::new("/")) {
            let note = "the filesystem's root is not mounted, so whatever is outside its mounted directories counts as unexplained";
            survey.notes.push(note.into());
        }
        survey.walk = self.wait_for(&self.walks.whole, &whole).await;
        let (mut source, mut part) = (survey.walk.clone(), None);
        let shown = match self.beneath() {
            None => Vec::from_iter((whole.tops.iter()).map(|top| (top.clone(), &*top.mount.point))),
            Some((top, path)) => {
                let lacks_detail = |walk: &Arc<Walk>| {
                    let found = walk.tree.find(&top.inner_path);
                    walk.gap.is_some() || !found.is_some_and(|index| walk.tree.has_detail(index))
                };
                if source.as_ref().is_some_and(lacks_detail) {
                    let plan = part.insert(plan(vec![top.clone()]));
                    let walk = self.wait_for(&self.walks.part, plan).await;
                    source = walk.filter(|walk| walk.plan.tops == plan.tops).or(source);
                }
                vec![(top, path)]
            }
        };
        // These start last, so that a caller who waits for a part does not queue behind the whole.
        for (job, plan) in [
            (&self.walks.part, part),
            (&self.walks.whole, Some(whole.clone())),
        ] {
            let is_outdated = job
                .latest()
                .is_some_and(|kept| self.is_outdated(&kept, usage));
            if let Some(plan) = plan.filter(|_| is_outdated) {
                job.start(self.walks.clone().run(self.finder.clone(), plan));
            }
        }

        let walks = [&survey.walk, &source].into_iter().flatten();
        let mut gaps = Vec::from_iter(walks.filter_map(|walk| walk.gap.as_ref()));
        gaps.dedup();
        (survey.notes).extend(
            gaps.iter()
                .map(|gap| format!("the walk is incomplete: {gap}")),
        );
        if let Some(walk) = source {
            survey.has_growth = walk.plan.period == self.question.period;
            let lists = shown
                .iter()
                .map(|(top, path)| self.largest(&walk, top, path));
            survey.directories = lists.flatten().collect();
            (survey.directories).sort_by_key(|(one, _)| Reverse(one.totals[Measure::Bytes]));
        }
    }

    /// The directory that the question names, unless that stands for the whole volume.
    fn beneath(&self) -> Option<(Top, &Path)> {
        let path = self.question.path.as_deref();
        let path = path.filter(|&path| path != self.walks.mount.point)?;
        let mount = self.table.containing(path)?.clone();
        let inner_path = layout::inner_path(&mount, path);
        Some((Top { mount, inner_path }, path))
    }

    fn largest(&self, walk: &Walk, top: &Top, path: &Path) -> Vec<(Directory, bool)> {
        let found = walk.tree.find(&top.inner_path);
        let directories = found.map(|index| largest::beneath(&walk.tree, index, path));
        let with_cover = |directory: Directory| {
            let reached = self.table.containing(&directory.path).map(|mount| {
                let inner_path = layout::inner_path(mount, &directory.path);
                (mount.device, inner_path)
            });
            let own = layout::inner_path(&top.mount, &directory.path);
            (directory, reached != Some((top.mount.device, own)))
        };
        directories.into_iter().flatten().map(with_cover).collect()
    }

    /// Returns the job's latest walk, after waiting for a new one if that is needed or quick.
    async fn wait_for(&self, job: &Job<Walk>, plan: &Plan) -> Option<Arc<Walk>> {
        let Question { asked, fresh, .. } = *self.question;
        let kept = job.latest().filter(|kept| kept.plan == *plan && !fresh);
        let (wait, needs_new) = match &kept {
            None => (self.question.wait, fresh),
            Some(kept) if is_small(kept) => (self.question.wait.min(SMALL_WALK_WAIT), true),
            Some(_) => return kept,
        };
        let is_wanted = |walk: &Walk| walk.plan == *plan && (walk.began >= asked || !needs_new);
        let run = || self.walks.clone().run(self.finder.clone(), plan.clone());
        tokio::select! {
            biased;
            _ = timeout_at((asked + wait).into(), job.until(is_wanted, run)) => {}
            () = self.walks.stalled_for(STALL_LIMITS[usize::from(fresh)]) => {}
        }
        job.latest()
    }

    fn is_outdated(&self, walk: &Walk, usage: Usage) -> bool {
        let search = self.finder.search.latest().filter(|last| last.is_complete);
        let held_bytes = search.map(|search| search.on(self.walks.mount.device).bytes);
        let has_changed = walk.usage.is_none_or(|[before, _]| before != usage)
            || held_bytes != walk.held_bytes
            || walk.began.elapsed() > MAX_AGE;
        has_changed && walk.began < self.question.asked
    }
}

fn is_small(walk: &Walk) -> bool {
    walk.totals()[Measure::Inodes] <= SMALL_WALK
}
