//! `awc run`. It starts a second copy of itself, which asks the daemon to be moved into the
//! workspace and then becomes the command. The first copy stays where it was and waits.
//!
//! Both are in one process group, so the terminal and job control reach the command directly.

use std::ffi::OsString;
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::{CommandExt, ExitStatusExt, parent_id};
use std::process::{self, Child, Command, ExitCode, ExitStatus};
use std::{env, fs};

use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal, Signal::*, kill, raise};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;

use super::args::Args;
use super::client::Client;
use super::error::Error;
use super::workspaces::route;
use crate::api::workspaces::Entered;
use crate::sys::process::keep_children_for_waiting;
use crate::text::Visible;

const FORWARDED: [Signal; 8] = [
    SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGWINCH,
];
/// The terminal sends these to the whole group, so the command has had them.
const FROM_TERMINAL: [Signal; 3] = [SIGINT, SIGQUIT, SIGWINCH];

#[derive(Debug, clap::Args)]
pub(super) struct RunArgs {
    /// Set in the second copy
    #[arg(long, hide = true)]
    child_of: Option<u32>,
    workspace: String,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

pub(super) fn run(client: &Client, args: &Args, run: &RunArgs) -> Result<ExitCode, Error> {
    match run.child_of {
        Some(parent) => become_command(client, run, parent),
        None => supervise(args, run).map_err(|error| Error::Local("run the command", error)),
    }
}

fn handled() -> SigSet {
    FORWARDED.into_iter().chain([SIGCHLD]).collect()
}

fn supervise(args: &Args, run: &RunArgs) -> io::Result<ExitCode> {
    keep_children_for_waiting()?;
    handled().thread_block()?;
    let signals = SignalFd::with_flags(&handled(), SfdFlags::SFD_CLOEXEC)?;
    let mut socket = OsString::from("--socket=");
    socket.push(&args.socket);
    let mut child = Command::new("/proc/self/exe")
        .arg0("awc")
        .arg(socket)
        .args(args.tenant.iter().map(|name| format!("--tenant={name}")))
        .args(args.json.then_some("--json"))
        .args(["run", &format!("--child-of={}", process::id())])
        .args(["--", &run.workspace])
        .args(&run.command)
        .spawn()?;
    let status = wait(&mut child, &signals)?;
    // A shell stops a script at Ctrl-C only if what it waited for died of that.
    if status.signal() == Some(SIGINT as i32) {
        SigSet::from(SIGINT).thread_unblock()?;
        raise(SIGINT)?;
    }
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    let code = code.and_then(|code| u8::try_from(code).ok());
    Ok(code.map_or(ExitCode::FAILURE, ExitCode::from))
}

fn wait(child: &mut Child, signals: &SignalFd) -> io::Result<ExitStatus> {
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        let Some(received) = signals.read_signal()? else {
            continue;
        };
        let signal = Signal::try_from(received.ssi_signo.cast_signed())?;
        let has_had_it = received.ssi_code == libc::SI_KERNEL && FROM_TERMINAL.contains(&signal);
        if signal != SIGCHLD && !has_had_it {
            // A command that has changed its user is out of our reach, and is still waited for.
            let _ = kill(Pid::from_raw(child.id().cast_signed()), signal);
        }
    }
}

fn become_command(client: &Client, run: &RunArgs, parent: u32) -> Result<ExitCode, Error> {
    // SIGKILL is the one way to end a program that cannot be forwarded.
    (prctl::set_pdeathsig(SIGKILL).and_then(|()| handled().thread_unblock()))
        .map_err(|errno| Error::Local("run the command", errno.into()))?;
    if parent_id() != parent {
        return Ok(ExitCode::FAILURE);
    }
    let entered = client.post(&route(&run.workspace, "enter"), None, &())?;
    let Entered {
        path,
        device,
        warning,
    } = entered.parse()?;
    if let Some(warning) = warning {
        let _ = writeln!(io::stderr(), "awc: warning: {}", Visible(&warning));
    }
    let arrive = || {
        env::set_current_dir(&path)?;
        let elsewhere = "it is not mounted in this mount namespace";
        (fs::metadata(".")?.dev() == device)
            .then_some(())
            .ok_or_else(|| io::Error::other(elsewhere))
    };
    arrive().map_err(|error| Error::Local("enter the workspace's directory", error))?;

    let (program, arguments) = run.command.split_first().expect("clap requires one");
    let error = (Command::new(program).args(arguments).env("PWD", &path)).exec();
    let program = program.to_string_lossy();
    let _ = writeln!(
        io::stderr(),
        "awc: cannot run {}: {error}",
        Visible(&program)
    );
    Ok(ExitCode::from(match error.kind() {
        ErrorKind::NotFound => 127,
        _ => 126,
    }))
}
