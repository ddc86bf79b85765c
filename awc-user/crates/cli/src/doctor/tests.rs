//! Hosts with one gap each, and what `doctor` makes of them.

use std::io::ErrorKind;

use awc_protocol::client::Error;

use super::{
    checks::{self, Check},
    host::Host,
};
use crate::fixtures;

const ALL: u64 = (1 << 41) - 1;
/// What Docker grants by default.
const CONTAINER: u64 = 0xa804_25fb;

fn host(effective: u64, bounding: u64) -> Host {
    Host {
        release: Ok("6.1.0-18-amd64\n".into()),
        btf: Ok(()),
        process_status: Ok(format!(
            "CapEff:\t{effective:016x}\nCapBnd:\t{bounding:016x}\n"
        )),
        uid_map: Some("         0          0 4294967295\n".into()),
        mounts: Ok("none /sys/fs/cgroup/unified cgroup2 rw 0 0\n".into()),
        psi: Ok(()),
    }
}

fn names(checks: &[Check], wanted: fn(&Check) -> bool) -> Vec<String> {
    let checks = checks.iter().filter(|check| wanted(check));
    checks.map(|check| check.name.clone()).collect()
}

fn without_daemon(host: &Host) -> Vec<Check> {
    checks::all(host, &Err(Error::NoDaemon("awcd.sock".into())))
}

#[test]
fn each_gap_that_ends_attribution_fails_alone() {
    let fatal = |change: fn(&mut Host)| {
        let mut host = host(ALL, ALL);
        change(&mut host);
        names(&without_daemon(&host), Check::is_fatal).concat()
    };
    assert_eq!(fatal(|host| host.release = Ok("6.0.19".into())), "kernel");
    assert_eq!(fatal(|host| host.release = Ok("10.0-rc1".into())), "");
    let failed = fatal(|host| host.btf = Err(ErrorKind::NotFound.into()));
    assert_eq!(failed, "btf");
    let failed = fatal(|host| host.uid_map = Some("0 1000 1".into()));
    assert_eq!(failed, "privileges");
    let failed = fatal(|host| host.mounts = Ok("cgroup2 /x tmpfs rw".into()));
    assert_eq!(failed, "cgroup2");
}

#[test]
fn either_way_of_loading_probes_is_enough() {
    let (read, admin, perfmon, bpf) = (1 << 2, 1 << 21, 1 << 38, 1 << 39);
    let fatal = |held| names(&without_daemon(&host(held, held)), Check::is_fatal);
    let works = |held| fatal(held).is_empty();
    assert!(works(read | admin) && works(read | bpf | perfmon));
    assert!(!works(read | bpf) && !works(admin) && !works(CONTAINER));
}

#[test]
fn an_ordinary_user_without_psi_or_a_daemon_is_only_warned() {
    let mut host = host(0, ALL);
    host.psi = Err(ErrorKind::Unsupported.into());
    let checks = without_daemon(&host);
    let failed = names(&checks, |check| !check.ok);
    assert_eq!(failed, ["privileges", "psi", "daemon"]);
    assert!(!checks.iter().any(Check::is_fatal));
}

#[test]
fn a_daemon_with_probes_outranks_the_callers_privileges() {
    let mut status = fixtures::status();
    status.probes[1].attached = false;
    let checks = checks::all(&host(0, CONTAINER), &Ok(status));
    assert_eq!(names(&checks, |check| !check.ok), ["probe:dirty"]);
    assert!(!checks.iter().any(Check::is_fatal));
}

#[test]
fn a_daemon_without_probes_fails_and_its_reason_is_given_once() {
    let mut status = fixtures::status();
    fixtures::detach_probes(&mut status, "EPERM");
    let checks = checks::all(&host(ALL, ALL), &Ok(status));
    assert_eq!(names(&checks, Check::is_fatal).len(), 3);
    assert_eq!(super::render(&checks).concat().matches("EPERM").count(), 1);
}
