//! Which volumes to watch, and their reserves.

use std::path::{Path, PathBuf};

use super::{
    Config,
    section::{Invalid, Section, Setting},
    values::Size,
};
use crate::disks::pressure::{Reserve, THRESHOLD_KEYS};
use awc_sys::{mounts::MountTable, space};

#[derive(Clone, Debug, Default)]
pub(crate) struct Volumes {
    /// Paths on the filesystems to watch. `None` is every writable local one.
    pub only: Option<Vec<PathBuf>>,
    pub state_reserve: Reserve,
    /// By mount point, so that one never falls to the filesystem beneath after an unmount.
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
                return Err(entry.invalid("path", "has an earlier entry; merge the two"));
            }
            volumes.reserves.push((path, read_reserve(&entry, &entry)?));
        }
        Ok(volumes)
    }
}

fn read_reserve(reserve: &Section<'_>, thresholds: &Section<'_>) -> Result<Reserve, Invalid> {
    let size = |section: &Section<'_>, key| Ok(section.optional(key)?.map(|Size(bytes)| bytes));
    let mut read = Reserve {
        bytes: size(reserve, "min_free_bytes")?,
        ..Reserve::default()
    };
    for (threshold, key) in read.thresholds.iter_mut().zip(THRESHOLD_KEYS) {
        *threshold = size(thresholds, key)?;
    }
    Ok(read)
}

impl Config {
    /// The checks that need this host: unset thresholds follow from each volume's size.
    pub(crate) fn check_volumes(&self, mounts: &MountTable) -> Result<(), Invalid> {
        let state = &self.volumes.state_reserve;
        self.check_order("pressure", state, Some(&self.state_dir))?;
        let state_dir = self
            .state_dir
            .ancestors()
            .find_map(|path| path.canonicalize().ok());
        let state_device = state_dir.and_then(|path| Some(mounts.containing(&path)?.device));
        for (index, (path, reserve)) in self.volumes.reserves.iter().enumerate() {
            let section = format!("volumes[{index}]");
            let mount = mounts.mounted_at(path);
            if *state != Reserve::default()
                && mount.is_some_and(|mount| Some(mount.device) == state_device)
            {
                let problem = "is the state volume, whose reserve [cache] or [pressure] sets too; keep one of the two";
                return Err(Setting::invalid(
                    &self.settings.get(),
                    &format!("{section}.path"),
                    problem,
                ));
            }
            self.check_order(&section, reserve, mount.map(|mount| &*mount.point))?;
        }
        Ok(())
    }

    fn check_order(
        &self,
        section: &str,
        reserve: &Reserve,
        at: Option<&Path>,
    ) -> Result<(), Invalid> {
        let total_bytes = at.and_then(space::beneath).map(|space| space.total_bytes);
        // A volume that is not there yet is checked again when it appears.
        let Err(disorder) = reserve.check(total_bytes) else {
            return Ok(());
        };
        let key = format!("{section}.{}", THRESHOLD_KEYS[disorder.blamed]);
        Err(Setting::invalid(&self.settings.get(), &key, disorder))
    }
}
