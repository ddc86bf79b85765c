//! Tests what a tenant can still do in a workspace while no daemon is running.

use crate::workspaces::rig::{ALICE, Rig};
use awc_tests::{Process, Sandbox, eventually, tool};
use nix::sys::signal::Signal;
use std::io::Write;
use std::process::Stdio;

#[test]
fn the_first_open_stat_and_close_of_a_cached_file_do_not_wait_for_a_daemon() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let mut rig = Rig::new(&sandbox);
    let notes = rig.mount(ALICE, "job").join("notes");
    // The shell must start no child before the daemon is killed. A child would inherit the file and
    // close it, and the test is about the first close.
    let script = r#"exec 3<"$1"; read -r line <&3; echo "$line"; read -r go
        exec 3<&-; stat -c %W "$1" >/dev/null; test "$(cat "$1")" = base"#;
    let (input, mut go) = std::io::pipe().unwrap();
    let mut shell = tool("sh");
    shell.args(["-c", script, "sh"]).arg(notes);
    let mut shell = Process::spawn(shell.stdin(input).stdout(Stdio::piped()));
    assert_eq!(shell.first_line().trim(), "base");

    rig.daemon.signal(Signal::SIGKILL);
    rig.daemon.wait();
    writeln!(go).unwrap();
    // Rebinding makes the rig drop before the shell if the test fails. That ends the FUSE holder
    // process, and so releases a shell that is stuck in a wait which SIGKILL cannot end.
    let _rig = rig;
    eventually("the shell ends", || shell.exited().is_some());
    assert!(shell.wait().success());
}
