//! A program on a real terminal: a tmux server of the test's own, with one window.

use crate::environment::poll;
use crate::{Process, Sandbox, eventually, eventually_some, run, test_timeout, tool};
use nix::sys::signal::Signal;
use std::path::{Path, PathBuf};
use std::process::Command;

/// A window of a fixed size. Dropping it ends the server, which hangs up on the program.
pub struct Terminal {
    socket: PathBuf,
    server: Process,
}

fn tmux(socket: &Path) -> Command {
    let mut tmux = tool("tmux");
    tmux.env("LC_ALL", "C.UTF-8").env_remove("TMUX");
    tmux.args(["-f", "/dev/null", "-S"]).arg(socket);
    tmux
}

impl Terminal {
    /// Runs `command`, with its arguments and environment, in a new window.
    pub fn open(sandbox: &Sandbox, command: &Command, columns: u16, rows: u16) -> Self {
        let socket = sandbox.new_path("tmux");
        let terminal = Self {
            server: Process::spawn(tmux(&socket).arg("-D")),
            socket,
        };
        eventually("tmux answers", || {
            let mut keep = terminal.client(&["set-option", "-g", "remain-on-exit", "on"]);
            keep.output().unwrap().status.success()
        });
        let (columns, rows) = (columns.to_string(), rows.to_string());
        let mut session = terminal.client(&["new-session", "-d", "-x", &columns, "-y", &rows]);
        for (name, value) in command.get_envs() {
            let value = value.unwrap_or_default();
            session.arg("-e").arg([name, value].join("=".as_ref()));
        }
        run(session.arg(command.get_program()).args(command.get_args()));
        terminal
    }

    /// Waits for a screen that `is_wanted` accepts, and returns its text.
    #[track_caller]
    pub fn wait_for(&self, what: &str, is_wanted: impl Fn(&str) -> bool) -> String {
        let screen = || run(&mut self.client(&["capture-pane", "-p"]));
        match poll(test_timeout(), || {
            Some(screen()).filter(|text| is_wanted(text))
        }) {
            Some(text) => text,
            None => panic!("the screen never showed {what}:\n{}", screen()),
        }
    }

    /// Types a key, as tmux names it.
    pub fn press(&self, key: &str) {
        run(&mut self.client(&["send-keys", key]));
    }

    /// Waits for the program to exit, and returns its status.
    #[track_caller]
    pub fn exit_status(&mut self) -> i32 {
        eventually_some("the terminal's program exits", || {
            // Built with libutempter, tmux can miss the signal, and then never reaps the program.
            self.server.signal(Signal::SIGCHLD);
            self.query("#{pane_dead_status}").parse().ok()
        })
    }

    /// Expands one of tmux's formats, such as `#{pane_title}`.
    pub fn query(&self, format: &str) -> String {
        let answer = run(&mut self.client(&["display-message", "-p", format]));
        answer.trim_end().to_owned()
    }

    /// A tmux client. `-N` keeps it from starting a server, which nothing would stop.
    fn client(&self, args: &[&str]) -> Command {
        let mut client = tmux(&self.socket);
        client.arg("-N").args(args);
        client
    }
}
