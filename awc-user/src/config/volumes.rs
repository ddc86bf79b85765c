//! Reads which volumes to watch, and their reserves and thresholds.

use std::path::{Path, PathBuf};

use awc_sys::{mounts::MountTable, space};

use super::{Config, Invalid, Section, Setting};
use crate::disks::pressure::{Reserve, THRESHOLD_KEYS};

#[derive(Clone, Debug, Default)]
pub(crate) struct Volumes {
    /// Paths on the filesystems to watch. `None` selects every writable local filesystem.
    pub only: Option<Vec<PathBuf>>,
    pub state_reserve: Reserve,
    /// Reserves by exact mount point, so that none applies to the parent filesystem after an
    /// unmount.
    pub reserves: Vec<(PathBuf, Reserve)>,
}

impl Volumes {
    pub(super) fn read(
        root: &Section<'_>,
        cache: &Section<'_>,
        pressure: &Section<'_>,
    ) -> Result<Self, Invalid> {
        let mut volumes = Self {
            only: pressure.optional("volumes")?,
            state_reserve: read_reserve(cache, pressure)?,
            reserves: Vec::new(),
        };
        for entry in root.list("volumes")? {
            let path = entry.required("path")?;
            if volumes.reserves.iter().any(|(known, _)| *known == path) {
                let problem = "an earlier entry has the same path; merge the two entries";
                return Err(entry.invalid("path", problem));
            }
            volumes.reserves.push((path, read_reserve(&entry, &entry)?));
        }
        Ok(volumes)
    }
}

fn read_reserve(reserve: &Section<'_>, thresholds: &Section<'_>) -> Result<Reserve, Invalid> {
    let mut read = Reserve {
        bytes: reserve.optional_size("min_free_bytes")?,
        ..Reserve::default()
    };
    for (threshold, key) in read.thresholds.iter_mut().zip(THRESHOLD_KEYS) {
        *threshold = thresholds.optional_size(key)?;
    }
    Ok(read)
}

impl Config {
    /// Makes the checks that depend on this host, where a volume's size sets its default
    /// thresholds.
    pub(crate) fn check_volumes(&self, mounts: &MountTable) -> Result<(), Invalid> {
        let state = &self.volumes.state_reserve;
        self.check_order("pressure", state, Some(&self.state_dir))?;
        let mut ancestors = self.state_dir.ancestors();
        let state_dir = ancestors.find_map(|path| path.canonicalize().ok());
        let state_device = state_dir.and_then(|path| Some(mounts.containing(&path)?.device));
        for (index, (path, reserve)) in self.volumes.reserves.iter().enumerate() {
            let section = format!("volumes[{index}]");
            let mount = mounts.mounted_at(path);
            if *state != Reserve::default()
                && mount.is_some_and(|mount| Some(mount.device) == state_device)
            {
                let problem = "this is the state volume, whose reserve is also set in [cache] or [pressure]; set it in only one place";
                let key = format!("{section}.path");
                return Err(Setting::invalid(&self.settings.get(), &key, problem));
            }
            self.check_order(&section, reserve, mount.map(|mount| &*mount.point))?;
        }
        Ok(())
    }

    fn check_order(
        &self,
        table: &str,
        reserve: &Reserve,
        at: Option<&Path>,
    ) -> Result<(), Invalid> {
        let total_bytes = at.and_then(space::beneath).map(|space| space.total_bytes);
        // A volume that is not mounted yet is checked again when it appears.
        let Err(disorder) = reserve.check(total_bytes) else {
            return Ok(());
        };
        let key = format!("{table}.{}", THRESHOLD_KEYS[disorder.key_index]);
        Err(Setting::invalid(&self.settings.get(), &key, disorder))
    }
}
