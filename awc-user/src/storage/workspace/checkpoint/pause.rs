//! Holds a workspace's cgroups frozen for one piece of work. A thread of its own thaws them at the
//! timeout, so a store or a disk that hangs cannot keep the tenant frozen.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use crate::{
    quota::limits::FREEZE_TIMEOUT,
    storage::workspace::{Error, Workspace, Workspaces},
};
use awc_sys::cgroup::{descend, has_gone};
use awc_text::Visible;

const FIRST_PAUSE: Duration = Duration::from_micros(100);
const LONGEST_PAUSE: Duration = Duration::from_millis(10);

impl Workspaces {
    /// Returns how long anything was frozen. `work` can ask whether its time is up.
    pub(super) fn paused<T>(
        &self,
        workspace: &Workspace,
        work: impl FnOnce(&dyn Fn() -> bool) -> Result<T, Error>,
    ) -> Result<(T, Duration), Error> {
        let (id, timeout) = (
            workspace.record()?.id,
            self.settings.checkpointing.freeze_timeout,
        );
        let _shut = workspace.door.lock();
        let mut cgroups = self.attached(workspace)?;
        cgroups.extend(
            self.cgroups
                .lock()
                .iter()
                .flat_map(|cgroups| cgroups.of(id)),
        );
        if cgroups.is_empty() {
            return Ok((work(&|| false)?, Duration::ZERO));
        }

        let (started, mut holds) = (Instant::now(), Vec::new());
        for cgroup in &cgroups {
            match self.containment.freezer.pause(cgroup) {
                Err(error) if has_gone(&error) => {}
                hold => holds.push(hold.map_err(Error::Freeze)?),
            }
        }
        let is_late = || started.elapsed() >= timeout;
        let late = |why: String| {
            let refusal = FREEZE_TIMEOUT.full(timeout, started.elapsed());
            Error::from(refusal.note(format!(
                "{why}; the tenant is thawed, and nothing was published"
            )))
        };
        let mut pause = FIRST_PAUSE;
        while let Some(running) = cgroups.iter().find(|cgroup| !is_frozen(cgroup)) {
            if is_late() {
                return Err(late(format!(
                    "the freeze did not complete: {}",
                    blame(running)
                )));
            }
            thread::sleep(pause);
            pause = (pause + pause / 2).min(LONGEST_PAUSE);
        }

        let (outcome, held) = thread::scope(|scope| {
            let (working, done) = mpsc::channel::<()>();
            let watchdog = scope.spawn(move || {
                let _ = done.recv_timeout(timeout.saturating_sub(started.elapsed()));
                drop(holds);
                started.elapsed()
            });
            let outcome = work(&is_late);
            drop(working);
            (outcome, watchdog.join().unwrap_or(timeout))
        });
        if held >= timeout {
            return Err(late(
                "reading what had changed, and the files that are open for writing, took too long"
                    .into(),
            ));
        }
        Ok((outcome?, held))
    }
}

/// One that has gone has no task left to wait for.
fn is_frozen(cgroup: &Path) -> bool {
    match fs::read_to_string(cgroup.join("cgroup.events")) {
        Ok(events) => events.contains("frozen 1"),
        Err(error) => has_gone(&error),
    }
}

/// Names a task that the freezer is waiting for.
fn blame(cgroup: &Path) -> String {
    let read = |path: PathBuf| fs::read_to_string(path).unwrap_or_default();
    let lists = descend(cgroup)
        .into_iter()
        .map(|cgroup| read(cgroup.join("cgroup.threads")));
    for task in lists.collect::<String>().lines() {
        let [name, place] =
            ["comm", "wchan"].map(|file| read(format!("/proc/{task}/{file}").into()));
        if !name.is_empty()
            && !["do_freezer_trap", "get_signal", "do_signal_stop"].contains(&&*place)
        {
            return format!(
                "task {task} ({}) is in a system call, waiting in {place}",
                Visible(name.trim_end())
            );
        }
    }
    format!(
        "a task of {} is in a system call",
        Visible(&cgroup.to_string_lossy())
    )
}
