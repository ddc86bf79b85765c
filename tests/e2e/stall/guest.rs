//! Tests that a stall is detected through a partition, and in a device-mapper device on a healthy
//! disk.

use super::{check_hang, check_slowness, slow_ext4};
use awc_tests::{Fs, MIB, Volume, VolumeBuilder};
use std::time::Duration;

fn mapped_ext4() -> VolumeBuilder {
    Volume::builder(Fs::Ext4, 64 * MIB).mapped()
}

#[test]
#[ignore = "needs the QEMU guest"]
fn a_hung_disk_raises_the_level_of_its_partition() {
    check_hang(slow_ext4().partitioned());
}

#[test]
#[ignore = "needs the QEMU guest"]
fn a_suspended_table_raises_the_level() {
    check_hang(mapped_ext4());
}

#[test]
#[ignore = "needs the QEMU guest"]
fn a_delaying_table_raises_the_level() {
    // dm-delay can release the readers together. For part of each round none has then waited long
    // enough to count as stalled, so the expected share is lower than on a plain disk.
    check_slowness(mapped_ext4(), Duration::from_millis(400), 0.55);
}
