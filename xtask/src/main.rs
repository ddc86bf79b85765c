//! Builds, runs, tests and benchmarks AWC. Each command does its own set-up on a fresh machine.

mod debian;
mod demo;
mod ebpf;
mod fuzz;
mod host;
mod package;
mod released;
mod soak;
mod stamp;
mod tasks;
mod vm;

use anyhow::Result;
use clap::Parser;
use std::ffi::OsString;

/// Builds, runs, tests and benchmarks AWC.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Compile the probes into the object that the daemon embeds
    BuildEbpf,
    /// Build the daemon and run it in the foreground, as root
    Run {
        /// Arguments for awcd
        #[arg(last = true)]
        args: Vec<OsString>,
    },
    /// Run every test of the workspace, as root
    Test {
        /// Run only the tests whose names contain this
        filter: Option<String>,
    },
    /// Check formatting and lints, in the probes too
    Lint,
    /// Run the end-to-end tests on Debian's kernels in QEMU
    VmTest(vm::Options),
    /// Run the whole-system test with new seeds for a while, or replay one seed
    Soak(soak::Options),
    /// Fuzz the tar reader and the stored formats
    Fuzz(fuzz::Options),
    /// Watch a tenant be stopped from filling a disk of the demo's own
    Demo(demo::Options),
    /// Build the Debian package, and print its path
    Package(package::Options),
    /// Test what `cargo install --git` makes of the last commit
    TestInstall,
    /// Run the benchmarks, as root
    Bench {
        /// Run only this benchmark target
        name: Option<String>,
        /// And only these parts of it
        parts: Vec<String>,
    },
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::BuildEbpf => ebpf::build(),
        Task::Run { args } => tasks::run(&args),
        Task::Test { filter } => tasks::test(filter.as_deref()),
        Task::Lint => tasks::lint(),
        Task::VmTest(options) => vm::test(&options),
        Task::Soak(options) => soak::run(&options),
        Task::Fuzz(options) => fuzz::run(&options),
        Task::Demo(options) => demo::run(options),
        Task::Package(options) => package::run(options),
        Task::TestInstall => package::test_install(),
        Task::Bench { name, parts } => tasks::bench(name.as_deref(), &parts),
    }
}
