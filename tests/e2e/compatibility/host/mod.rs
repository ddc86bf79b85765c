mod crate_api;
mod interface;
mod json_output;
mod openapi;
mod state_image;
mod stored_state;
mod tree;
mod upgrade;

use crate::manual::pages::checkout;
use awc_tests::{Sandbox, run, tool};
use std::path::PathBuf;
use std::{env, fs};

/// Has a directory for each release, named after its commit.
const RELEASES: &str = "tests/e2e/compatibility/releases";
const INTERFACE: &str = "interface.txt";
const STATE_IMAGE: &str = "state.ext4.zst";

/// The file of this name of each release.
fn recorded(name: &str) -> Vec<PathBuf> {
    let releases = fs::read_dir(checkout().join(RELEASES)).unwrap();
    let files = Vec::from_iter(releases.map(|release| release.unwrap().path().join(name)));
    assert!(!files.is_empty(), "{RELEASES} is empty");
    files
}

#[test]
#[ignore = "writes into the checkout; see docs/compatibility.md"]
fn record_a_release() {
    let commit = env::var("AWC_TEST_RELEASE").expect("set AWC_TEST_RELEASE to the commit");
    env::var_os("AWC_TEST_PROGRAMS").expect("set AWC_TEST_PROGRAMS to that commit's programs");
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let (source, release) = (
        sandbox.new_dir("source"),
        checkout().join(RELEASES).join(&commit),
    );
    let archive = source.with_extension("tar");
    let mut git = tool("git");
    git.args(["-c", "safe.directory=*", "archive", &commit, "--output"]);
    run(git.arg(&archive).current_dir(checkout()));
    run(tool("tar").arg("-xf").arg(archive).current_dir(&source));

    fs::create_dir_all(&release).unwrap();
    let lines = interface::describe(&sandbox, &source).into_iter();
    fs::write(
        release.join(INTERFACE),
        String::from_iter(lines.map(|line| line + "\n")),
    )
    .unwrap();
    state_image::write(&sandbox, &release.join(STATE_IMAGE));
}
