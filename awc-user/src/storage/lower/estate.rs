//! What one connection leaves to the next daemon: its device, its journal, and a list of who has
//! which view. That is all it takes to go on serving, so a start need not read the workspaces first.
//!
//! The three are in fd_store for as long as the list is not empty.

use std::{
    collections::BTreeMap,
    fs::File,
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{Owner, journal::Journal, wire::READ_AHEAD_BYTES};
use crate::fd_store::FdStore;
use awc_sys::{fuse, memory::Memo};

/// Starts the names of every version's files.
pub(super) const PREFIX: &str = "lower";
/// A daemon that does not know a connection's version ends it, so that nobody waits for ever.
const VERSION: u32 = 1;

pub(super) struct Estate {
    pub fd_store: FdStore,
    pub mount_point: PathBuf,
    pub device: Arc<File>,
    pub journal: Arc<File>,
    /// Of the journal, the list and the device.
    pub names: [String; 3],
    list: Mutex<List>,
}

struct List {
    memo: Memo,
    entries: BTreeMap<u64, Entry>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Entry {
    pub workspace: String,
    #[serde(with = "hex")]
    pub manifest: Vec<u8>,
    pub owner: Owner,
}

/// One entry, which leaves the list on drop.
pub(super) struct Listed(Arc<Estate>, u64);

impl Estate {
    /// Mounts a new connection.
    pub(super) fn mount(fd_store: &FdStore, path: &Path) -> io::Result<Arc<Self>> {
        let (journal, memo) = (Journal::create()?, Memo::new("awc-views")?);
        let (entries, device) = (BTreeMap::new(), fuse::mount(path)?.into());
        // Without sysfs, large files are only slower.
        drop(fuse::set_read_ahead(path, READ_AHEAD_BYTES));
        Ok(Arc::new(Self {
            fd_store: fd_store.clone(),
            mount_point: path.into(),
            device,
            journal,
            names: names(path)?,
            list: Mutex::new(List { memo, entries }),
        }))
    }

    /// That of the connection mounted at `path`, if all of it has been kept and it is in use.
    pub(super) fn find(fd_store: &FdStore, path: &Path) -> Option<Arc<Self>> {
        let names = names(path).ok()?;
        let [journal, list, device] = names.each_ref().map(|name| fd_store.get(name));
        let memo = Memo::open(list?);
        let entries = decode(&memo.load().ok()?).filter(|entries| !entries.is_empty())?;
        Some(Arc::new(Self {
            fd_store: fd_store.clone(),
            mount_point: path.into(),
            device: device.filter(|device| !fuse::has_ended(device))?,
            journal: journal?,
            names,
            list: Mutex::new(List { memo, entries }),
        }))
    }

    pub(super) fn entries(&self) -> BTreeMap<u64, Entry> {
        self.list.lock().entries.clone()
    }

    /// Takes charge of one of the [`Self::entries`] that an earlier daemon made.
    pub(super) fn adopt(self: &Arc<Self>, number: u64) -> Listed {
        Listed(self.clone(), number)
    }

    pub(super) fn is_in_use(&self) -> bool {
        !self.list.lock().entries.is_empty()
    }

    pub(super) fn add(self: &Arc<Self>, entry: Entry) -> io::Result<Listed> {
        let list = &mut *self.list.lock();
        let number = (list.entries.last_key_value()).map_or(0, |(last, _)| last + 1);
        list.entries.insert(number, entry);
        (list.save()).inspect_err(|_| drop(list.entries.remove(&number)))?;
        if list.entries.len() == 1 {
            let files = [&self.journal, list.memo.file(), &self.device];
            (self.names.iter().zip(files)).for_each(|(name, file)| self.fd_store.keep(name, file));
        }
        Ok(Listed(self.clone(), number))
    }
}

impl List {
    fn save(&mut self) -> io::Result<()> {
        let entries = Vec::from_iter(self.entries.values());
        self.memo.save(&serde_json::to_vec(&entries)?)
    }
}

impl Drop for Listed {
    fn drop(&mut self) {
        let Self(estate, number) = self;
        let list = &mut *estate.list.lock();
        if estate.fd_store.is_closed() {
            return;
        }
        list.entries.remove(number);
        // At worst the next daemon serves a view that nobody has.
        drop(list.save());
        // A connection that has ended gives its number, and so its names, to the next.
        let is_ours = |kept| Arc::ptr_eq(&kept, &estate.device);
        if list.entries.is_empty() && estate.fd_store.get(&estate.names[2]).is_some_and(is_ours) {
            (estate.names.iter().rev()).for_each(|name| estate.fd_store.release(name));
        }
    }
}

pub(super) fn decode(bytes: &[u8]) -> Option<BTreeMap<u64, Entry>> {
    let entries: Vec<Entry> = serde_json::from_slice(bytes).ok()?;
    Some((0..).zip(entries).collect())
}

fn names(path: &Path) -> io::Result<[String; 3]> {
    let number = fuse::number(path)?;
    Ok(["requests", "views", "device"].map(|part| format!("{PREFIX}{VERSION}-{number}-{part}")))
}
