//! Tests that a tenant is charged by name even if its cgroup is removed before the daemon sees it.

use crate::support::{assert_near, fresh_scrape};
use awc_tests::{Daemon, Fs, MIB, Sandbox, Volume, eventually};
use nix::sys::signal::Signal;

#[test]
fn a_cgroup_made_and_removed_between_two_samples_is_charged_by_name() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let volumes = [Fs::Ext4, Fs::Xfs].map(|fs| Volume::new(&sandbox, fs, 320 * MIB));
    let runner = sandbox.cgroup("runner");
    let mut daemon = Daemon::builder()
        .watch(&volumes.each_ref())
        .tenant("ci", &runner)
        .start(&sandbox);

    // Stopping the daemon ensures that it takes no sample while the cgroups exist.
    daemon.signal(Signal::SIGSTOP);
    let unit = sandbox.cgroup("brief.service");
    for (cgroup, file, bytes) in [(&runner, "a", 4 * MIB), (&unit, "b", 7 * MIB)] {
        let job = cgroup.child("job/step");
        for volume in &volumes {
            job.run(&mut sandbox.workload("buffered", volume.path().join(file), bytes));
        }
    }
    runner.remove();
    unit.remove();
    daemon.signal(Signal::SIGCONT);

    let due = [("ci", 4 * MIB), ("brief.service", 7 * MIB)];
    eventually("both tenants are charged", || {
        let scrape = daemon.scrape();
        (due.iter()).all(|(tenant, _)| scrape.usage(tenant, &volumes[1]).dirtied > 0.0)
    });
    // After a few more samples, the probe's record of the removed cgroups is gone. The daemon must
    // still know their names when the writeback happens.
    (0..3).for_each(|_| drop(fresh_scrape(&daemon)));
    for volume in &volumes {
        volume.sync();
        let scrape = fresh_scrape(&daemon);
        for (tenant, bytes) in due {
            let usage = scrape.usage(tenant, volume);
            assert_near(&format!("dirtied by {tenant}"), usage.dirtied, bytes);
            assert_near(&format!("written by {tenant}"), usage.written, bytes);
        }
    }
}
