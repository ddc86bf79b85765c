//! The command line. Its names are promised to scripts.

use std::path::PathBuf;

use clap::builder::NonEmptyStringValueParser;
use clap::{Parser, Subcommand};

/// See who fills or stalls this host's disks.
#[derive(Debug, Parser)]
#[command(
    name = "awc",
    version,
    after_help = "Exit status: 0 success, 2 usage, 65 a request that can never succeed,\n\
                  75 out of capacity (try again later), 1 anything else."
)]
pub(super) struct Args {
    /// The daemon's socket
    #[arg(
        long,
        global = true,
        value_name = "PATH",
        env = "AWC_SOCKET",
        default_value = "/run/awc/awcd.sock"
    )]
    pub socket: PathBuf,

    /// Act for this tenant (root only)
    #[arg(long, global = true, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    pub tenant: Option<String>,

    /// Print one JSON document on stdout, and errors as JSON on stderr
    #[arg(long, global = true)]
    pub json: bool,

    /// Make a change safe to retry: the same key returns the first result
    #[arg(long, global = true, value_name = "KEY", value_parser = NonEmptyStringValueParser::new())]
    pub idempotency_key: Option<String>,

    #[command(subcommand)]
    pub command: Command,
}

#[derive(Debug, Subcommand)]
pub(super) enum Command {
    /// Show how close each volume is to trouble, and why
    Status,
    /// Show who has written what since the daemon started, or over a period
    Tenants(super::history::usage::TenantsArgs),
    /// Watch levels, tenants, hot files and latency live
    Top,
    /// Check what this host supports, and how to fix each gap
    Doctor,
    /// Write the man pages and shell completions of awc and awcd
    Generate {
        /// Such as /usr/local/share
        directory: PathBuf,
    },
    #[command(flatten)]
    Snapshots(super::snapshots::Command),
    /// Show each limit: its value, source and use, and how it is enforced
    Limits,
    /// Mount a snapshot as a new workspace, or resume one, and print its path
    Mount(super::workspaces::MountArgs),
    /// Run a command in a workspace's directory and cgroup
    Run(super::run::RunArgs),
    #[command(flatten)]
    Checkpoints(super::checkpoints::Command),
    /// Unmount a workspace, keeping its changes
    Unmount { workspace: String },
    /// Unmount a workspace and delete it
    Rm {
        workspace: String,
        /// Delete it even if it has changes that are in no snapshot
        #[arg(long)]
        discard: bool,
    },
    /// List workspaces and snapshots
    Ls(super::ls::LsArgs),
    #[command(flatten)]
    Leases(super::leases::Command),
    #[command(flatten)]
    History(super::history::Command),
    /// Show, freeze, thaw or off-board tenants
    #[command(subcommand)]
    Tenant(super::tenant::Command),
    /// Look after the daemon's own database (root only)
    #[command(subcommand)]
    State(StateCommand),
}

#[derive(Debug, Subcommand)]
pub(super) enum StateCommand {
    /// Empty the database's log, and give its unused space back
    Compact {
        /// Only empty the log, which works on a volume below its reserve
        #[arg(long)]
        checkpoint_only: bool,
    },
}

/// Whether a command line that could not be parsed asks for JSON.
pub(super) fn mention_json() -> bool {
    std::env::args_os()
        .take_while(|arg| arg != "--")
        .any(|arg| arg == "--json")
}
