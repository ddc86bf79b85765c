//! Reads what the probes know of an XFS volume's space, which speculative preallocation distorts in
//! `statvfs`. A reading takes no lock.

use awc_common::{MAX_PREALLOCATED_FILES, Preallocated};
use awc_sys::bpf::Plain;
use aya::maps::{HashMap, MapData, PerCpuArray};

#[derive(Clone, Copy, Debug)]
pub(crate) struct XfsSpace {
    /// The net bytes that all files have gained, from an arbitrary start.
    pub grown: i64,
    /// The bytes that XFS has preallocated by itself, and would take back rather than fail a write.
    pub preallocated: u64,
}

pub(super) struct XfsMaps {
    pub volume_growth: PerCpuArray<MapData, u64>,
    pub preallocated: HashMap<MapData, u64, Plain<Preallocated>>,
}

impl XfsMaps {
    pub(super) fn read(&self, volume: u16) -> Option<XfsSpace> {
        let cpus = self.volume_growth.get(&volume.into(), 0).ok()?;
        let grown = cpus.iter().fold(0, |sum, part| part.wrapping_add(sum));
        // An entry that is removed under the iterator sends it back to the start.
        let entries = self
            .preallocated
            .iter()
            .take(2 * MAX_PREALLOCATED_FILES as usize);
        let files = std::collections::HashMap::<_, _>::from_iter(entries.flatten());
        let own = files
            .values()
            .filter(|file| file.0.volume == u64::from(volume));
        Some(XfsSpace {
            grown: grown.cast_signed(),
            preallocated: own.map(|file| file.0.bytes).sum(),
        })
    }
}
