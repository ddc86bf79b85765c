//! The store of a soak run, and the ways in which the test makes it fail.

use super::machine::Machine;
use super::plan::{Action, Outage, Plan, StoreKind};
use awc_tests::{Daemon, DaemonBuilder, Fault, Fs, MIB, S3, Sandbox, Volume, run};
use rustix::fs::{CWD, RenameFlags, renameat_with};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

/// The prefix of the operator's objects, both in a directory store and in the test's bucket.
const TENANT: &str = "tenants/default";
const PACKS_IN_BUCKET: &str = "test/tenants/default/packs/";

pub(super) struct Store {
    backend: Backend,
    /// The names of the packs, oldest first. Names are random, so a seed chooses a pack by its age.
    packs: Vec<String>,
    /// The file that keeps a copy of the lost pack until it is restored.
    lost_copy: PathBuf,
}

enum Backend {
    /// The directory is on a volume of its own if the run has to slow it down.
    Directory(PathBuf, Option<Volume>),
    Bucket(S3),
}

impl Store {
    /// Makes the store, and starts the hosts that use it.
    pub(super) fn start(sandbox: &Sandbox, plan: &Plan) -> (Self, Vec<Machine>) {
        let start = |builder: DaemonBuilder| Machine::start(sandbox, plan, builder);
        let (backend, machines) = match plan.store {
            StoreKind::OnStateVolume => {
                let machine = start(Daemon::builder());
                let directory = machine.daemon.state_dir().join("store");
                (Backend::Directory(directory, None), vec![machine])
            }
            StoreKind::Directory => {
                let volume = (plan.has(Action::Begin(Outage::SlowStore)))
                    .then(|| Volume::builder(Fs::Ext4, 1024 * MIB).slow().mount(sandbox));
                let directory = match &volume {
                    Some(volume) => volume.path().join("store"),
                    None => sandbox.new_dir("store"),
                };
                let config = format!("store.url = \"file://{}\"", directory.display());
                let machines = [(); 2].map(|()| start(Daemon::builder().config(&config)));
                (Backend::Directory(directory, volume), machines.into())
            }
            StoreKind::Bucket => {
                let s3 = S3::start(sandbox).expect("the seed is skipped without an S3 server");
                let machines = [(); 2].map(|()| start(s3.daemon()));
                (Backend::Bucket(s3), machines.into())
            }
        };
        let store = Self {
            backend,
            packs: Vec::new(),
            lost_copy: sandbox.path().join("lost-pack"),
        };
        (store, machines)
    }

    pub(super) fn set_slow(&self, is_slow: bool) {
        match &self.backend {
            Backend::Directory(_, volume) => {
                let delay = Duration::from_millis(if is_slow { 3 } else { 0 });
                volume.as_ref().unwrap().set_delay(delay);
            }
            Backend::Bucket(s3) if is_slow => {
                s3.proxy.inject(Fault::Slow(Duration::from_millis(40)), "");
            }
            Backend::Bucket(s3) => s3.proxy.clear_fault(),
        }
    }

    /// Takes the store down or brings it back. For a directory store, the tenant's directory is
    /// swapped with a file, so that every path in it gives ENOTDIR.
    pub(super) fn set_down(&self, is_down: bool) {
        match &self.backend {
            Backend::Directory(directory, _) => {
                let (tenant, aside) = (directory.join(TENANT), directory.join("aside"));
                if is_down {
                    File::create(&aside).unwrap();
                }
                renameat_with(CWD, &tenant, CWD, &aside, RenameFlags::EXCHANGE).unwrap();
                if !is_down {
                    fs::remove_file(aside).unwrap();
                }
                sync_filesystem(directory);
            }
            Backend::Bucket(s3) if is_down => s3.proxy.inject(Fault::Down, ""),
            Backend::Bucket(s3) => s3.proxy.clear_fault(),
        }
    }

    /// Returns the packs that the store has now. They are oldest first if this is called after
    /// every upload.
    pub(super) fn list_packs(&mut self) -> &[String] {
        let mut present: Vec<String> = match &self.backend {
            Backend::Directory(directory, _) => {
                let entries = fs::read_dir(directory.join(TENANT).join("packs")).unwrap();
                let names = entries
                    .flatten()
                    .map(|entry| entry.file_name().into_string().unwrap());
                // A name with `#` is a staging file, which is not a pack yet.
                names.filter(|name| !name.contains('#')).collect()
            }
            Backend::Bucket(s3) => {
                let query = format!(
                    "?list-type=2&prefix={}",
                    PACKS_IN_BUCKET.replace('/', "%2F")
                );
                let listing = run(&mut S3::curl(s3.address(), &query));
                let start = format!("<Key>{PACKS_IN_BUCKET}");
                let keys = listing.split(&start).skip(1);
                keys.map(|rest| rest.split('<').next().unwrap().into())
                    .collect()
            }
        };
        present.sort();
        self.packs.retain(|pack| present.contains(pack));
        present.retain(|pack| !self.packs.contains(pack));
        self.packs.append(&mut present);
        &self.packs
    }

    pub(super) fn lose_pack(&self, pack: &str) {
        match &self.backend {
            Backend::Directory(directory, _) => {
                let path = directory.join(TENANT).join("packs").join(pack);
                fs::copy(&path, &self.lost_copy).unwrap();
                fs::remove_file(path).unwrap();
                sync_filesystem(directory);
            }
            Backend::Bucket(s3) => {
                let curl = || S3::curl(s3.address(), &format!("{PACKS_IN_BUCKET}{pack}"));
                run(curl().arg("--output").arg(&self.lost_copy));
                run(curl().args(["--request", "DELETE"]));
            }
        }
    }

    pub(super) fn restore_pack(&self, pack: &str) {
        match &self.backend {
            Backend::Directory(directory, _) => {
                fs::copy(
                    &self.lost_copy,
                    directory.join(TENANT).join("packs").join(pack),
                )
                .unwrap();
                sync_filesystem(directory);
            }
            Backend::Bucket(s3) => {
                let mut curl = S3::curl(s3.address(), &format!("{PACKS_IN_BUCKET}{pack}"));
                run(curl.arg("--upload-file").arg(&self.lost_copy));
            }
        }
    }
}

/// Keeps a power cut from undoing what the test did to a store on the state volume.
fn sync_filesystem(directory: &Path) {
    nix::unistd::syncfs(File::open(directory).unwrap()).unwrap();
}
