//! Writes from many short-lived cgroups in turn, far faster than a process for each could.

use anyhow::Result;
use clap::Parser;
use std::fs;
use std::path::PathBuf;

/// For each number from FIRST up to END: makes a cgroup, writes a file from it, leaves it and removes it.
#[derive(Parser)]
struct Args {
    /// The directory of the cgroup to make them in. Its child `idle` must exist
    parent: PathBuf,
    /// Where the files go
    directory: PathBuf,
    /// The size of each file
    bytes: usize,
    #[arg(num_args = 2, value_names = ["FIRST", "END"], required = true)]
    numbers: Vec<u32>,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let content = vec![0xA5; args.bytes];
    for number in args.numbers[0]..args.numbers[1] {
        let name = format!("job-{number}");
        let cgroup = args.parent.join(&name);
        fs::create_dir(&cgroup)?;
        fs::write(cgroup.join("cgroup.procs"), "0")?;
        fs::write(args.directory.join(name), &content)?;
        fs::write(args.parent.join("idle/cgroup.procs"), "0")?;
        fs::remove_dir(cgroup)?;
    }
    Ok(())
}
