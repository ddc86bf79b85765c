//! Tests how the daemon contains a tenant that writes too much. Bob is usually that tenant, and
//! alice is his neighbour.

mod guest;
mod hogs;
mod host;
mod site;

use self::site::{Site, disk};
use awc_tests::{Fs, MIB, Sandbox};

/// This test is small enough for the QEMU guest, where it shows that the probes count the same on
/// an older kernel.
#[test]
fn a_tenant_over_its_byte_limit_is_frozen_told_why_and_thawed_by_a_truncation() {
    use crate::workspaces::rig::BOB;

    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let volume = disk(&sandbox, Fs::Ext4, 256 * MIB);
    let site = Site::start(&sandbox, &volume, MIB, "", "max_upper_bytes = \"4MiB\"");
    let mounted = site.mount(BOB, "job");
    let script = "head -c 6M /dev/zero >> big; while [ -e big ]; do sleep 0.1; done; echo finished";
    let mut job = site.job(BOB, "job", &["sh", "-c", script]);

    assert_eq!(site.wait_until_frozen("bob")["reason"], "upper_bytes");
    job.wait_for("bob is frozen: its workspaces hold");
    job.wait_for("have tenants[1].max_upper_bytes raised");
    let refusal = site.refused(
        BOB,
        &["run", "job", "true"],
        75,
        "delete files from outside",
    );
    assert_eq!(refusal["limit"], "quota.max_upper_bytes");
    assert_eq!(refusal["value"], 4 * MIB);
    let row = site.limit("quota.max_upper_bytes");
    assert_eq!(row["how"], "measured: freezes the tenant");
    assert!(row["used"].as_u64().unwrap() > 4 * MIB);

    // The frozen writer may have the file open, so truncating frees its space where deleting would
    // not.
    std::fs::write(mounted.join("big"), "").unwrap();
    site.sh(BOB, "job", "rm big");
    job.wait_for("finished");
    assert!(job.process.wait().success());
}
