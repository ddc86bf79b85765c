//! Tests that `dd` under `awc run` is stopped by its tenant's limit, or else before the volume fills.

use super::server::RESERVE;
use awc_tests::{
    Daemon, Fs, Job, LimitedTenants, MIB, Sandbox, Volume, eventually, on_each_filesystem, tool,
};
use std::path::Path;
use std::process::Command;

/// How soon a writer is stopped depends on the machine's load, so the benchmark has the real target.
const MAX_OVERSHOOT: u64 = 192 * MIB;

on_each_filesystem!(
    dd_that_never_syncs_is_frozen_before_the_volume_fills,
    dd_is_frozen_near_its_limit,
    forty_tenants_are_each_frozen_near_their_limit,
);

fn dd() -> Command {
    let mut dd = tool("dd");
    dd.args([
        "if=/dev/zero",
        "bs=1M",
        &format!("of={}", LimitedTenants::FILE),
    ]);
    dd
}

fn dd_that_never_syncs_is_frozen_before_the_volume_fills(sandbox: &Sandbox, fs: Fs) {
    let volume = Volume::new(sandbox, fs, 640 * MIB);
    let daemon = Daemon::builder()
        .state_dir(volume.path().join("awc"))
        .watch(&[])
        .ignore_stall()
        .config(&format!("cache.min_free_bytes = {RESERVE}"))
        .start(sandbox);
    let empty = sandbox.new_dir("empty");
    daemon.awc(&[
        "--tenant=hog",
        "import",
        empty.to_str().unwrap(),
        "--name=empty",
    ]);
    let mounted = daemon.awc(&["--tenant=hog", "mount", "empty", "--name=job"]);

    let mut awc = daemon.client(&["--tenant=hog", "run", "job", "dd"]);
    let mut job = Job::start(sandbox, awc.args(dd().get_args()));
    eventually("dd is frozen", || {
        assert_eq!(job.process.exited(), None, "the volume filled");
        daemon.standing("hog")["frozen"] == true
    });
    assert_eq!(daemon.standing("hog")["reason"], "volume_bytes");
    volume.sync();
    assert!(volume.free_bytes() > 0, "the volume filled");
    let file = Path::new(mounted["path"].as_str().unwrap()).join(LimitedTenants::FILE);
    let written = file.metadata().unwrap().len();
    assert!(written > RESERVE, "it was stopped after {written} bytes");
}

fn assert_frozen_near_the_limit(tenants: &LimitedTenants<'_>) {
    let written = tenants.write_until_frozen(&dd());
    // The upper's directories count too, so a tenant can be stopped with slightly less in its file.
    let allowed = tenants.limit() - MIB..tenants.limit() + MAX_OVERSHOOT;
    let in_mib = Vec::from_iter(written.iter().map(|bytes| bytes / MIB));
    assert!(
        written.iter().all(|bytes| allowed.contains(bytes)),
        "with a limit of {} MiB, the tenants wrote {in_mib:?} MiB",
        tenants.limit() / MIB
    );
}

fn dd_is_frozen_near_its_limit(sandbox: &Sandbox, fs: Fs) {
    let tenants = LimitedTenants::start(sandbox, fs, 1, 64 * MIB);
    assert_frozen_near_the_limit(&tenants);
    tenants.delete_and_thaw();
    assert_frozen_near_the_limit(&tenants);
}

fn forty_tenants_are_each_frozen_near_their_limit(sandbox: &Sandbox, fs: Fs) {
    assert_frozen_near_the_limit(&LimitedTenants::start(sandbox, fs, 40, 8 * MIB));
}
