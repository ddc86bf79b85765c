//! Hook: `sched_switch`. Times each sleep in I/O wait, until the task runs again. This sees what
//! request latency misses: waits for a queue slot, for a throttle and for dirty pages to drain.
//!
//! It runs at every context switch, so one without I/O wait costs two loads and nothing else.

use awc_common::{AccountKey, Device, Field, NO_VOLUME, SYSTEM_CGROUP, Tally};
use aya_ebpf::{macros::btf_tracepoint, programs::BtfTracePointContext};

use crate::{
    accounts,
    kernel::{Typed, field, now},
    pending::{self, WAITS},
    tasks::Task,
    wake,
};

#[btf_tracepoint(function = "sched_switch")]
fn awc_switch(ctx: BtfTracePointContext) -> u32 {
    let (leaving, arriving) = (Typed(ctx.arg(1)), Typed(ctx.arg(2)));
    if in_iowait(leaving) && ctx.arg::<u32>(3) != TASK_RUNNING {
        fell_asleep(Task(leaving));
    }
    if in_iowait(arriving) {
        woke(arriving);
    }
    0
}

const TASK_RUNNING: u32 = 0;

#[inline(always)]
fn in_iowait(task: Typed) -> bool {
    u32::from(task.get::<u8>(Field::TaskInIowait)) & field(Field::TaskInIowaitMask) != 0
}

#[inline(always)]
fn fell_asleep(task: Task) {
    let (cgroup, volume) = (task.payer(), task.last_volume());
    let account = accounts::open(AccountKey::new(cgroup, volume));
    // The flusher waits long on any disk that it keeps busy, so that says nothing of a volume.
    let device = Device {
        volume: if cgroup == SYSTEM_CGROUP {
            NO_VOLUME
        } else {
            volume
        },
        ..Device::UNKNOWN
    };
    if pending::begin(&WAITS, task.0.address(), account, device).is_none() {
        wake::tally(Tally::WaitLost);
    }
}

#[inline(always)]
fn woke(task: Typed) -> Option<()> {
    let wait = pending::end(pending::find(&WAITS, task.address())?)?;
    accounts::counters(wait.account as u16)?.wait_ns += now().saturating_sub(wait.since_ns);
    Some(())
}
