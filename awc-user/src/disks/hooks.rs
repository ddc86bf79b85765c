//! Runs the hooks of the policies that apply to a culprit. Starting a hook never waits: a few threads
//! take hooks from a bounded queue, and end when it is empty.

use std::{
    collections::VecDeque, path::PathBuf, process::Command, sync::Arc, thread, time::Duration,
};

use awc_text::Visible;
use parking_lot::Mutex;
use serde_json::json;

use super::{blame::Verdict, containment::Settings};
use crate::{
    history::{Kind, Record, Recorder},
    live::Live,
};

const METRIC: &str = "awc_hook_runs_total";
const TIME_LIMIT: Duration = Duration::from_secs(30);
const MAX_RUNNING: usize = 4;
const MAX_WAITING: usize = 64;
const SEARCH_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// The naming of a discovered tenant as the culprit on a volume.
#[derive(Clone)]
pub(crate) struct Occasion {
    pub tenant: Arc<str>,
    /// The cgroup that the tenant is named after.
    pub cgroup: PathBuf,
    pub volume: Arc<str>,
    pub verdict: Verdict,
}

struct Job {
    /// The program and its arguments. The config refuses an empty list.
    argv: Vec<String>,
    occasion: Occasion,
}

#[derive(Clone, Copy, PartialEq)]
enum Outcome {
    Succeeded,
    Failed,
    TimedOut,
    Skipped,
    DryRun,
}

impl Outcome {
    fn label(self) -> &'static str {
        match self {
            Self::Succeeded => "succeeded",
            Self::Failed => "failed",
            Self::TimedOut => "timed_out",
            Self::Skipped => "skipped",
            Self::DryRun => "dry_run",
        }
    }
}

#[derive(Default)]
struct Queue {
    waiting: VecDeque<Job>,
    threads: usize,
}

#[derive(Clone)]
pub(crate) struct Hooks {
    settings: Live<Settings>,
    recorder: Recorder,
    queue: Arc<Mutex<Queue>>,
}

impl Hooks {
    /// Starts each series of the counter at zero, so that a first run shows as an increase.
    pub(crate) fn new(settings: Live<Settings>, recorder: Recorder) -> Self {
        use Outcome::*;
        metrics::describe_counter!(
            METRIC,
            "Hooks that were due for a culprit, by how they ended."
        );
        for outcome in [Succeeded, Failed, TimedOut, Skipped, DryRun] {
            metrics::counter!(METRIC, "outcome" => outcome.label()).absolute(0);
        }
        Self {
            settings,
            recorder,
            queue: Arc::default(),
        }
    }

    pub(crate) fn start(&self, occasion: Occasion) {
        let settings = self.settings.get();
        let policies = settings.policies.applying_to(&occasion.cgroup);
        for argv in policies.filter_map(|policy| policy.hook.clone()) {
            let occasion = occasion.clone();
            let job = Job { argv, occasion };
            match settings.dry_run {
                true => self.report(&job, Outcome::DryRun, "would have run"),
                false => self.enqueue(job),
            }
        }
    }

    fn enqueue(&self, job: Job) {
        let mut queue = self.queue.lock();
        if queue.waiting.len() >= MAX_WAITING {
            let why = format!("was skipped, because {MAX_WAITING} hooks were waiting already");
            return self.report(&job, Outcome::Skipped, &why);
        }
        if queue.threads < MAX_RUNNING {
            let (hooks, thread) = (self.clone(), thread::Builder::new().name("hook".into()));
            if let Err(error) = thread.spawn(move || hooks.run_waiting()) {
                return self.report(&job, Outcome::Failed, &format!("could not start: {error}"));
            }
            queue.threads += 1;
        }
        queue.waiting.push_back(job);
    }

    fn run_waiting(&self) {
        while let Some(job) = self.next_or_retire() {
            let (outcome, what) = match awc_sys::child::run(job.command(), TIME_LIMIT) {
                Ok(Some(status)) if status.success() => (Outcome::Succeeded, "succeeded".into()),
                Ok(Some(status)) => (Outcome::Failed, format!("failed ({status})")),
                Ok(None) => {
                    let seconds = TIME_LIMIT.as_secs();
                    (Outcome::TimedOut, format!("was killed after {seconds} s"))
                }
                Err(error) => (Outcome::Failed, format!("could not start: {error}")),
            };
            self.report(&job, outcome, &what);
        }
    }

    fn next_or_retire(&self) -> Option<Job> {
        let mut queue = self.queue.lock();
        let job = queue.waiting.pop_front();
        queue.threads -= usize::from(job.is_none());
        job
    }

    /// The tenant can read the event, so only the log names the operator's program.
    fn report(&self, job: &Job, outcome: Outcome, what: &str) {
        let Occasion { tenant, volume, .. } = &job.occasion;
        let message = format!("a policy's hook for the culprit on {volume} {what}");
        let (name, program, shown) = (Visible(tenant), &job.argv[0], Visible(&message));
        match outcome {
            Outcome::Succeeded | Outcome::DryRun => {
                tracing::info!(tenant = %name, program, "{shown}")
            }
            _ => tracing::warn!(tenant = %name, program, "{shown}"),
        }
        let dry_run = outcome == Outcome::DryRun;
        let action = if dry_run { "would_hook" } else { "hook" };
        let data = json!({"volume": &**volume, "dry_run": dry_run, "outcome": outcome.label()});
        (self.recorder).record(Record::new(tenant, Kind::Containment, action, &message).data(data));
        metrics::counter!(METRIC, "outcome" => outcome.label()).increment(1);
    }
}

impl Job {
    fn command(&self) -> Command {
        let (occasion, verdict) = (&self.occasion, &self.occasion.verdict);
        let share = verdict.share().unwrap_or_default();
        let mut command = Command::new(&self.argv[0]);
        (command.args(&self.argv[1..]).env_clear())
            .env("PATH", SEARCH_PATH)
            .env("AWC_TENANT", &*occasion.tenant)
            .env("AWC_CGROUP", &occasion.cgroup)
            .env("AWC_VOLUME", &*occasion.volume)
            .env("AWC_RESOURCE", verdict.resource_label())
            .env("AWC_SHARE", format!("{share:.2}"))
            .env("AWC_LEVEL", verdict.level.label());
        command
    }
}
