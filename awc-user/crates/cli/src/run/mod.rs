//! `awc run`. It starts a second copy of itself, which asks the daemon to be moved into the
//! workspace and then becomes the command. The first copy stays where it was: it waits, prints
//! containment's messages, and answers for the command's large allocations.
//!
//! Both are in one process group, so the terminal and job control reach the command directly.

mod gate;
mod notices;

use std::ffi::OsString;
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::{CommandExt, ExitStatusExt, parent_id};
use std::process::{self, Child, Command, ExitCode, ExitStatus, Stdio};
use std::sync::{Arc, mpsc};
use std::{env, fs, thread};

use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal, Signal::*, kill, raise};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{Pid, geteuid};

use self::gate::Gate;
use self::notices::Notices;
use super::args::Args;
use super::client::Client;
use super::error::Error;
use super::workspaces::route;
use awc_protocol::OPERATOR;
use awc_protocol::workspaces::Entered;
use awc_sys::process::keep_children_for_waiting;
use awc_sys::seccomp::{self, Listener};
use awc_text::Visible;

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
    /// Set in the copy that answers for what a command has left running
    #[arg(long, hide = true)]
    keep_gate: bool,
    workspace: String,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

pub(super) fn run(client: &Client, args: &Args, run: &RunArgs) -> Result<ExitCode, Error> {
    let local = |error| Error::Local("run the command", error);
    if let Some(parent) = run.child_of {
        return become_command(client, run, parent);
    }
    if run.keep_gate {
        handled()
            .thread_unblock()
            .map_err(|errno| local(errno.into()))?;
        let listener = io::stdin().as_fd().try_clone_to_owned().map_err(local)?;
        Gate::new(Listener(listener)).keep(client);
        return Ok(ExitCode::SUCCESS);
    }
    // Unless it names one, root is told about every tenant.
    let tenant = (args.tenant.clone()).or_else(|| geteuid().is_root().then(|| OPERATOR.into()));
    let own = || Client::new(args.socket.clone(), tenant.clone());
    supervise(args, run, Notices::start(own()?), own()?).map_err(local)
}

fn handled() -> SigSet {
    FORWARDED.into_iter().chain([SIGCHLD]).collect()
}

fn warn(message: &str) {
    let _ = writeln!(io::stderr(), "awc: warning: {}", Visible(message));
}

/// Another copy of this program, in the role that `flag` gives it.
fn copy(args: &Args, run: &RunArgs, flag: &str) -> io::Result<Command> {
    let mut socket = OsString::from("--socket=");
    socket.push(std::path::absolute(&args.socket)?);
    let mut copy = Command::new("/proc/self/exe");
    copy.arg0("awc")
        .arg(socket)
        .args(args.tenant.iter().map(|name| format!("--tenant={name}")))
        .args(args.json.then_some("--json"))
        .args(["run", flag, "--", &run.workspace])
        .args(&run.command);
    Ok(copy)
}

fn supervise(args: &Args, run: &RunArgs, notices: Notices, client: Client) -> io::Result<ExitCode> {
    keep_children_for_waiting()?;
    handled().thread_block()?;
    let signals = SignalFd::with_flags(&handled(), SfdFlags::SFD_CLOEXEC)?;
    thread::Builder::new().spawn(move || notices.follow())?;
    let (kept, gates) = mpsc::channel::<Arc<Gate>>();
    thread::Builder::new().spawn(move || gates.iter().for_each(|gate| gate.keep(&client)))?;
    let mut command = copy(args, run, &format!("--child-of={}", process::id()))?;
    // The filter is on a thread that ends with the command, so it is clear whether any process
    // has it afterwards.
    let confined = thread::Builder::new().spawn(move || {
        let gate = seccomp::confine()?.map(|listener| Arc::new(Gate::new(listener)));
        if let Some(gate) = gate.clone() {
            kept.send(gate).map_err(io::Error::other)?;
        }
        io::Result::Ok((wait(&mut command.spawn()?, &signals)?, gate))
    })?;
    let (status, gate) = confined.join().expect("it does not panic")?;
    if let Some(gate) = gate.filter(|gate| gate.close_if_in_use()) {
        let mut keeper = copy(args, run, "--keep-gate")?;
        keeper
            .stdin(gate.listener.0.try_clone()?)
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        // It outlives this process, and ends with the last of the command's.
        if let Err(error) = keeper.current_dir("/").process_group(0).spawn() {
            warn(&format!(
                "what the command has left running cannot use fallocate: {error}"
            ));
        }
    }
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
        warn(&warning);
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
