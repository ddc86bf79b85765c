//! Makes the cache follow the state volume's level, and no other volume's.

use std::sync::Arc;

use tokio::sync::watch;

use crate::{
    disks::pressure::{Level, Report},
    storage::cache::{Cache, Pressure},
};

/// Spawns two tasks, so that an eviction stuck on a hung disk does not delay the next level.
pub(super) fn follow(cache: Cache, mut reports: watch::Receiver<Arc<Report>>) {
    let (wake, mut woken) = watch::channel(());
    let evictor = cache.clone();
    let pass_on = move |report: &Report| {
        if let Some(pressure) = pressure(report) {
            cache.set_pressure(pressure);
            if pressure.level >= Level::CacheEviction {
                wake.send_replace(());
            }
        }
    };
    pass_on(&reports.borrow_and_update());
    tokio::spawn(async move {
        while reports.changed().await.is_ok() {
            pass_on(&reports.borrow_and_update());
        }
    });
    tokio::spawn(async move {
        while woken.changed().await.is_ok() {
            match evictor.reclaim().await {
                Ok(evicted) if evicted.objects > 0 => {
                    let (objects, bytes) = (evicted.objects, evicted.bytes);
                    tracing::info!(objects, bytes, "evicted from the cache under pressure");
                }
                Ok(_) => {}
                Err(error) => tracing::debug!(%error, "cannot evict from the cache"),
            }
        }
    });
}

fn pressure(report: &Report) -> Option<Pressure> {
    let volume = report.volumes.iter().find(|volume| volume.holds_state)?;
    Some(Pressure {
        level: volume.level,
        reserve_bytes: volume.thresholds.reserve,
        target_free_bytes: volume.thresholds.free_bytes_for_normal(),
    })
}
