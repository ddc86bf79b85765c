//! Runs another program for a limited time, without what is special about the daemon's process.

use std::{
    io,
    os::unix::process::CommandExt,
    panic,
    process::{Child, Command, ExitStatus, Stdio},
    thread,
    time::{Duration, Instant},
};

use nix::{
    errno::Errno,
    sys::signal::{SigHandler, SigSet, Signal, signal},
};
use rustix::{
    fs::{Mode, OFlags},
    process::{self, Pid, Resource, WaitId, WaitIdOptions},
};

const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// The soft limit on descriptors that programs expect. Those that use `select` fail above it.
const USUAL_DESCRIPTORS: u64 = 1024;

/// Runs `command` in a session of its own, with `/dev/null` as its only open file. Its process group
/// is killed when it exits or when `limit` has passed, in which case the result is `None`. This call blocks.
pub fn run(mut command: Command, limit: Duration) -> io::Result<Option<ExitStatus>> {
    command.current_dir("/").stdin(Stdio::null());
    command.stdout(Stdio::null()).stderr(Stdio::null());
    // SAFETY: `reset_process` makes only system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(reset_process) };
    let supervise = move || {
        // The child must not hold the daemon's descriptors even until `exec`, which can hang on a
        // disk. So this thread first takes a descriptor table that has none of them.
        // SAFETY: other threads keep the old table, and this thread uses no descriptor from it.
        Errno::result(unsafe {
            libc::syscall(
                libc::SYS_close_range,
                3,
                u32::MAX,
                libc::CLOSE_RANGE_UNSHARE,
            )
        })?;
        wait(command.spawn()?, limit)
    };
    let thread = thread::Builder::new().name("child".into());
    (thread.spawn(supervise)?.join()).unwrap_or_else(|panic| panic::resume_unwind(panic))
}

fn wait(mut child: Child, limit: Duration) -> io::Result<Option<ExitStatus>> {
    let (pid, started) = (Pid::from_child(&child), Instant::now());
    // The child is reaped only after the kill, so that its group's id cannot have been reused.
    let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    let mut has_exited = false;
    while !has_exited && started.elapsed() < limit {
        thread::sleep(POLL_INTERVAL);
        has_exited = process::waitid(WaitId::Pid(pid), peek)?.is_some();
    }
    // This fails only if nothing is left in the group that we may signal.
    let _ = process::kill_process_group(pid, process::Signal::KILL);
    Ok(Some(child.wait()?).filter(|_| has_exited))
}

/// Runs in the child between `fork` and `exec`.
fn reset_process() -> io::Result<()> {
    process::setsid()?;
    // Nobody would enforce the time limit once the daemon is gone.
    process::set_parent_process_death_signal(Some(process::Signal::KILL))?;
    for each in Signal::iterator() {
        // SAFETY: this installs no handler. It fails, harmlessly, for SIGKILL and SIGSTOP.
        let _ = unsafe { signal(each, SigHandler::SigDfl) };
    }
    SigSet::empty().thread_set_mask()?;
    let mut descriptors = process::getrlimit(Resource::Nofile);
    descriptors.current = descriptors.current.map(|soft| soft.min(USUAL_DESCRIPTORS));
    process::setrlimit(Resource::Nofile, descriptors)?;
    // These two fail only where they would favour the child more than the daemon is favoured.
    let _ = process::setpriority_process(None, 0);
    let flags = OFlags::WRONLY | OFlags::CLOEXEC;
    let _ = rustix::fs::open(c"/proc/self/oom_score_adj", flags, Mode::empty())
        .and_then(|file| rustix::io::write(file, b"0"));
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::{fs::File, io::Read};

    use super::*;

    #[test]
    fn a_program_that_overruns_is_killed_with_its_children() {
        let name = format!("awc-child-{}", std::process::id());
        let fifo = std::env::temp_dir().join(name);
        nix::unistd::mkfifo(&fifo, nix::sys::stat::Mode::S_IRWXU).unwrap();
        let mut command = Command::new("/bin/sh");
        let script = "(sleep 20; echo survived) >\"$0\" & wait";
        command.args(["-c", script]).arg(&fifo);
        let running = thread::spawn(|| run(command, Duration::from_secs(2)));
        let mut said = String::new();
        let read = File::open(&fifo).unwrap().read_to_string(&mut said);
        std::fs::remove_file(&fifo).unwrap();
        assert_eq!((read.unwrap(), &*said), (0, ""));
        assert_eq!(running.join().unwrap().unwrap(), None);
    }

    #[test]
    fn a_missing_program_is_an_error_and_a_failure_has_its_status() {
        let run = |program| run(Command::new(program), Duration::from_secs(60));
        assert_eq!(run("/no/such").unwrap_err().kind(), io::ErrorKind::NotFound);
        assert_eq!(run("/bin/false").unwrap().unwrap().code(), Some(1));
    }
}
