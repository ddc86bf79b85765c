//! `awc run`. It starts a second copy of itself, which asks the daemon to move it into the
//! workspace's cgroup and then execs the command. The first copy stays in its own cgroup, where no
//! freeze reaches it: it waits, prints warnings, and answers the command's large `fallocate`s.
//!
//! Both copies are in one process group, so the terminal and job control reach the command
//! directly.

mod fallocate;
mod warnings;

use std::{
    env,
    ffi::OsString,
    fs,
    io::{self, ErrorKind, Write},
    os::{
        fd::AsFd,
        unix::{
            fs::MetadataExt,
            process::{CommandExt, ExitStatusExt, parent_id},
        },
    },
    process::{self, Child, Command, ExitCode, ExitStatus, Stdio},
    sync::{Arc, mpsc},
    thread,
};

use awc_protocol::{OPERATOR, client::Client, workspaces::Entered};
use awc_sys::{
    process::keep_children_for_waiting,
    seccomp::{self, Listener},
};
use awc_text::Visible;
use nix::{
    sys::{
        prctl,
        signal::{
            SigSet,
            Signal::{self, *},
            kill, raise,
        },
        signalfd::{SfdFlags, SignalFd},
    },
    unistd::{Pid, geteuid},
};

use self::{fallocate::FallocateGuard, warnings::WarningPrinter};
use crate::{args::Args, error::Error, output::warn, workspaces::route};

const FORWARDED: [Signal; 8] = [
    SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGWINCH,
];
/// The terminal sends these to the whole process group, so they need no forwarding.
const FROM_TERMINAL: [Signal; 3] = [SIGINT, SIGQUIT, SIGWINCH];

#[derive(Debug, clap::Args)]
pub(super) struct RunArgs {
    /// Set in the copy that becomes the command: the pid of the first copy
    #[arg(long, hide = true)]
    child_of: Option<u32>,
    /// Set in the copy that answers `fallocate` for processes that the command left running
    #[arg(long = "keep-gate", hide = true)]
    answer_fallocate: bool,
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
    if run.answer_fallocate {
        handled()
            .thread_unblock()
            .map_err(|errno| local(errno.into()))?;
        let listener = io::stdin().as_fd().try_clone_to_owned().map_err(local)?;
        FallocateGuard::new(Listener(listener)).serve(client);
        return Ok(ExitCode::SUCCESS);
    }
    // Without a tenant, root would get the warnings of every tenant.
    let tenant = (args.tenant.clone()).or_else(|| geteuid().is_root().then(|| OPERATOR.into()));
    let connect = || Client::new(args.socket.clone(), tenant.clone());
    supervise(args, run, WarningPrinter::start(connect()?), connect()?).map_err(local)
}

fn handled() -> SigSet {
    FORWARDED.into_iter().chain([SIGCHLD]).collect()
}

/// A command that starts another copy of this program, in the role that `flag` gives it.
fn reexec(args: &Args, run: &RunArgs, flag: &str) -> io::Result<Command> {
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

fn supervise(
    args: &Args,
    run: &RunArgs,
    warnings: WarningPrinter,
    client: Client,
) -> io::Result<ExitCode> {
    keep_children_for_waiting()?;
    handled().thread_block()?;
    let signals = SignalFd::with_flags(&handled(), SfdFlags::SFD_CLOEXEC)?;
    thread::Builder::new().spawn(move || warnings.follow())?;
    let (guard_sender, guards) = mpsc::channel::<Arc<FallocateGuard>>();
    thread::Builder::new().spawn(move || guards.iter().for_each(|guard| guard.serve(&client)))?;
    let mut command = reexec(args, run, &format!("--child-of={}", process::id()))?;
    // The seccomp filter is installed on a thread that ends with the command. Any user of the
    // filter after that is therefore a process that the command left running.
    let confined = thread::Builder::new().spawn(move || {
        let guard = seccomp::confine()?.map(|listener| Arc::new(FallocateGuard::new(listener)));
        if let Some(guard) = guard.clone() {
            guard_sender.send(guard).map_err(io::Error::other)?;
        }
        io::Result::Ok((wait(&mut command.spawn()?, &signals)?, guard))
    })?;
    let (status, guard) = confined.join().expect("it does not panic")?;
    if let Some(guard) = guard.filter(|guard| guard.stop_if_in_use()) {
        let mut successor = reexec(args, run, "--keep-gate")?;
        successor
            .stdin(guard.listener.0.try_clone()?)
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        // The successor outlives this process, and ends with the command's last process.
        if let Err(error) = successor.current_dir("/").process_group(0).spawn() {
            warn(&format!(
                "processes that the command left running cannot use fallocate: {error}"
            ));
        }
    }
    // A shell stops a script at Ctrl-C only if the program that it waited for died of SIGINT.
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
        let was_sent_to_group =
            received.ssi_code == libc::SI_KERNEL && FROM_TERMINAL.contains(&signal);
        if signal != SIGCHLD && !was_sent_to_group {
            // This fails if the command has changed its user. The command is still waited for.
            let _ = kill(Pid::from_raw(child.id().cast_signed()), signal);
        }
    }
}

fn become_command(client: &Client, run: &RunArgs, parent: u32) -> Result<ExitCode, Error> {
    // The parent cannot forward SIGKILL, so the kernel is asked to pass the parent's death on.
    (prctl::set_pdeathsig(SIGKILL).and_then(|()| handled().thread_unblock()))
        .map_err(|errno| Error::Local("run the command", errno.into()))?;
    if parent_id() != parent {
        return Ok(ExitCode::FAILURE);
    }
    let entered = client.post(&route(&run.workspace, "enter"), &())?;
    let entered: Entered = entered.parse()?;
    if let Some(warning) = &entered.warning {
        warn(warning);
    }
    let enter = || {
        env::set_current_dir(&entered.path)?;
        let elsewhere = "it is not mounted in this mount namespace";
        match fs::metadata(".")?.dev() == entered.device {
            true => Ok(()),
            false => Err(io::Error::other(elsewhere)),
        }
    };
    enter().map_err(|error| Error::Local("enter the workspace's directory", error))?;

    let (program, arguments) = run.command.split_first().expect("clap requires one");
    let error = (Command::new(program)
        .args(arguments)
        .env("PWD", &entered.path))
    .exec();
    let program = Visible(&program.to_string_lossy()).to_string();
    // If stderr is gone, the exit status still says what happened.
    let _ = writeln!(io::stderr(), "awc: cannot run {program}: {error}");
    Ok(ExitCode::from(match error.kind() {
        ErrorKind::NotFound => 127,
        _ => 126,
    }))
}
