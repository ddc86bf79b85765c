//! The running task: who pays for what it does, and which volume it last used.

use awc_common::{Field, NO_VOLUME, SYSTEM_CGROUP};
use aya_ebpf::{helpers::bpf_get_current_task_btf, macros::map, maps::Array};

use crate::kernel::{Typed, value};

const PF_LOCAL_THROTTLE: u32 = 0x0010_0000;
const PF_KTHREAD: u32 = 0x0020_0000;

const SLOTS: u32 = 4096;

/// A task's address, shifted to make room for a volume. The scheduler does not know what a
/// task waits for, so a wait is charged to the volume that the task used last.
#[map]
static LAST_VOLUMES: Array<u64> = Array::with_max_entries(SLOTS, 0);

#[derive(Clone, Copy)]
pub struct Task(pub Typed);

impl Task {
    #[inline(always)]
    pub fn current() -> Self {
        // SAFETY: takes no arguments.
        Self(Typed(unsafe { bpf_get_current_task_btf() } as u64))
    }

    /// The cgroup that pays.
    #[inline(always)]
    pub fn payer(self) -> u64 {
        if self.0.get::<u32>(Field::TaskFlags) & PF_KTHREAD != 0 {
            return SYSTEM_CGROUP;
        }
        // Four loads are cheaper than the helper that does the same.
        let cgroup = self
            .0
            .follow(Field::TaskCgroups)
            .follow(Field::CgroupsDefault);
        cgroup.follow(Field::CgroupNode).get(Field::NodeId)
    }

    /// Whether it is a kernel thread other than those that write files for someone else, as
    /// the loop driver's and the NFS server's do.
    #[inline(always)]
    pub fn is_housekeeper(self) -> bool {
        self.0.get::<u32>(Field::TaskFlags) & (PF_KTHREAD | PF_LOCAL_THROTTLE) == PF_KTHREAD
    }

    #[inline(always)]
    pub fn note_volume(self, volume: u16) {
        let address = self.0.address();
        let note = address.0 << 16 | u64::from(volume);
        // Storing only a change keeps the cache line shared.
        if let Some(slot) = value(LAST_VOLUMES.get_ptr_mut(address.slot(SLOTS)))
            && *slot != note
        {
            *slot = note;
        }
    }

    #[inline(always)]
    pub fn last_volume(self) -> u16 {
        let address = self.0.address();
        match LAST_VOLUMES.get(address.slot(SLOTS)) {
            Some(&note) if (note ^ address.0 << 16) >> 16 == 0 => note as u16,
            _ => NO_VOLUME,
        }
    }
}
