//! `awc mount`, `unmount` and `rm`, and the workspaces' table in `awc ls`.

use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use rustix::fs::{self, CWD, Mode, OFlags, ResolveFlags};

use super::args::Args;
use super::client::Client;
use super::error::Error;
use super::layout::{Align, paragraph, table};
use super::show;
use awc_protocol::workspaces::{Condition, Offer, Summary};
use awc_protocol::workspaces::{Listing, Mount, Remove, Removed};
use awc_text::Visible;

pub(super) const WORKSPACES: &str = "/v1/workspaces";
const SHORT_ID: usize = 12;

#[derive(Debug, clap::Args)]
pub(super) struct MountArgs {
    /// A name or an id. Leave it out to resume a workspace with its changes
    snapshot: Option<String>,
    /// The workspace's name
    #[arg(long, value_name = "WORKSPACE")]
    name: String,
    /// Mount it on this empty directory of yours
    #[arg(long, value_name = "DIR")]
    at: Option<PathBuf>,
    /// Allow no writes. This works even when the disk is short of space
    #[arg(long)]
    read_only: bool,
}

pub(super) fn route(workspace: &str, action: &str) -> String {
    let name = utf8_percent_encode(workspace, NON_ALPHANUMERIC);
    format!("{WORKSPACES}/{name}/{action}")
}

pub(super) fn mount(client: &Client, args: &Args, mount: &MountArgs) -> Result<ExitCode, Error> {
    let is_for_another = args.tenant.is_some() && rustix::process::geteuid().is_root();
    // The daemon takes it from this process, so it stays open until the answer.
    let held = (mount.at.as_deref()).map(|path| hold(path, is_for_another));
    let held = held.transpose()?;
    let request = Mount {
        snapshot: mount.snapshot.clone(),
        at: held.as_ref().map(|(_, offer)| *offer),
        read_only: mount.read_only,
    };
    let key = args.idempotency_key.as_deref();
    let done = client.post(&route(&mount.name, "mount"), key, &request)?;
    show(&done, args.json, |mounted: &Summary| {
        Vec::from_iter(mounted.path.iter().map(|path| Visible(path).to_string()))
    })
}

/// Root follows no symlink on a tenant's behalf: the tenant may have aimed it at one of root's.
fn hold(path: &Path, is_for_another: bool) -> Result<(OwnedFd, Offer), Error> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let (resolve, kind) = match is_for_another {
        true => (ResolveFlags::NO_SYMLINKS, ", through no symlink"),
        false => (ResolveFlags::empty(), ""),
    };
    let open = || {
        let directory = fs::openat2(CWD, path, flags, Mode::empty(), resolve)?;
        let offer = Offer {
            descriptor: directory.as_raw_fd(),
            inode: fs::fstat(&directory)?.st_ino,
        };
        std::io::Result::Ok((directory, offer))
    };
    open().map_err(|error| {
        Error::Usage(format!(
            "--at {}: {error}. Name an empty directory that you own{kind}.",
            path.display()
        ))
    })
}

pub(super) fn unmount(client: &Client, args: &Args, name: &str) -> Result<ExitCode, Error> {
    let key = args.idempotency_key.as_deref();
    let done = client.post(&route(name, "unmount"), key, &())?;
    show(&done, args.json, |done: &Summary| {
        let name = Visible(&done.name);
        vec![match done.changed {
            true => format!("Unmounted {name}. Its changes are kept: `awc mount --name {name}`."),
            false => format!("Unmounted {name}."),
        }]
    })
}

pub(super) fn remove(
    client: &Client,
    args: &Args,
    name: &str,
    discard: bool,
) -> Result<ExitCode, Error> {
    let key = args.idempotency_key.as_deref();
    let done = client.post(&route(name, "remove"), key, &Remove { discard })?;
    show(&done, args.json, |done: &Removed| {
        let with = if done.discarded {
            " and its changes"
        } else {
            ""
        };
        vec![format!("Removed {}{with}.", Visible(&done.name))]
    })
}

pub(super) fn render(Listing { workspaces }: &Listing) -> Vec<String> {
    if workspaces.is_empty() {
        return vec!["No workspaces. Make one with `awc mount SNAPSHOT --name NAME`.".into()];
    }
    let row = |workspace: &Summary| {
        let state = match workspace.state {
            Condition::Mounted if workspace.read_only => "read-only",
            Condition::Mounted => "mounted",
            Condition::Unmounted => "unmounted",
            Condition::Recovering => "recovering",
            Condition::Detached => "detached",
            Condition::Deleting => "deleting",
            Condition::Damaged => "damaged",
        };
        let snapshot = workspace.snapshot.as_deref().unwrap_or("-");
        [
            workspace.name.clone(),
            workspace.tenant.clone(),
            state.into(),
            if workspace.changed { "yes" } else { "no" }.into(),
            snapshot.chars().take(SHORT_ID).collect(),
            workspace.path.clone().unwrap_or_else(|| "-".into()),
        ]
    };
    let columns = [
        "WORKSPACE",
        "TENANT",
        "STATE",
        "CHANGED",
        "SNAPSHOT",
        "PATH",
    ];
    let columns = columns.map(|heading| (heading, Align::Left));
    let mut lines = table(columns, workspaces.iter().map(row));
    for Summary {
        name,
        problem,
        warning,
        ..
    } in workspaces
    {
        let label = format!("{name}: ");
        lines.extend(
            problem
                .iter()
                .chain(warning)
                .flat_map(|text| paragraph(&label, text)),
        );
    }
    lines
}
