//! A command whose output can be read while it runs.

use crate::{Process, Sandbox, eventually};
use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;

/// A running command. Dropping it kills the command, and prints its last lines if the test is failing.
pub struct Job {
    /// The command's process.
    pub process: Process,
    output: PathBuf,
}

impl Job {
    /// Starts `command`, and sends its stdout and stderr to a file in the sandbox.
    pub fn start(sandbox: &Sandbox, command: &mut Command) -> Self {
        let output = sandbox.new_dir("job").join("output");
        let file = File::options()
            .append(true)
            .create(true)
            .open(&output)
            .unwrap();
        let process = Process::spawn(command.stdout(file.try_clone().unwrap()).stderr(file));
        Self { process, output }
    }

    /// Returns what the job has printed so far, on both stdout and stderr.
    pub fn output(&self) -> String {
        fs::read_to_string(&self.output).unwrap()
    }

    /// How many times the job has printed `line` as a whole line.
    pub fn count(&self, line: &str) -> usize {
        self.output().lines().filter(|found| *found == line).count()
    }

    /// Waits until the job has printed `words`.
    #[track_caller]
    pub fn wait_for(&self, words: &str) {
        eventually(&format!("it prints {words:?}"), || {
            self.output().contains(words)
        });
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let output = self.output();
            eprintln!(
                "---- a job's last lines ----\n{:#?}",
                Vec::from_iter(output.lines().rev().take(5))
            );
        }
    }
}
