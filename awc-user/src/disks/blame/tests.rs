//! The rule, on the incidents that an operator meets.

use std::time::Duration;

use awc_sys::space::{Inodes, Space};

use super::*;
use crate::disks::{
    containment::Resource,
    observe::{GrowthSum, Net},
    pressure::{Cause, Level, Policy, Reserve},
};

const MIB: i64 = 1 << 20;

/// A volume of 1,000 MiB and 10,000 inodes. Space is short from 150 MiB, and inodes from 1,024.
fn shortage(free_mib: u64, free_inodes: u64, cause: Option<Cause>) -> Option<Shortage> {
    let space = Space {
        free_bytes: free_mib << 20,
        total_bytes: 1000 << 20,
        inodes: Some(Inodes {
            free: free_inodes,
            total: 10_000,
        }),
    };
    let thresholds = Reserve::default().derived(space.total_bytes);
    Shortage::of(&space, &thresholds, &Policy::default(), cause)
}

/// Each tenant comes with its growth in MiB and in inodes.
fn blame(shortage: Option<Shortage>, tenants: &[(&str, i64, i64)]) -> Blame {
    let net = |&(name, mib, inodes): &(&str, i64, i64)| {
        let bytes = mib * MIB;
        (name.into(), Net { bytes, inodes })
    };
    let growth = GrowthSum {
        period: Duration::from_secs(30),
        tenants: tenants.iter().map(net).collect(),
        files: Vec::new(),
    };
    let (verdict, largest) = (shortage.unwrap()).judge(Level::CacheEviction, Some(&growth));
    Blame::Short {
        verdict,
        largest,
        evidence: Evidence::default(),
    }
}

fn kind(free_mib: u64, tenants: &[(&str, i64, i64)]) -> &'static str {
    let blame = blame(shortage(free_mib, 9000, None), tenants);
    let (kind, _) = blame.describe(|_| true);
    assert_eq!(blame.culprit().is_some(), kind == "culprit");
    kind
}

#[test]
fn the_resource_is_what_is_short_and_the_cause_decides_between_two() {
    let resource = |mib, inodes, cause| Some(shortage(mib, inodes, Some(cause))?.resource);
    let (bytes, inodes) = (Cause::FreeBytes(0, 0), Cause::FreeInodes(0, 0));
    assert_eq!(resource(10, 10, bytes), Some(Resource::Bytes));
    assert_eq!(resource(140, 10, inodes), Some(Resource::Inodes));
    assert_eq!(resource(900, 10, bytes), Some(Resource::Inodes));
    assert_eq!(resource(900, 9000, bytes), None, "the level only lingers");
}

#[test]
fn the_largest_grower_of_the_short_resource_is_named() {
    let tenants = [("log", 75, 1), ("mail", 25, 1500), ("cleaner", -40, -9)];
    assert_eq!(
        blame(shortage(90, 9000, None), &tenants)
            .describe(|_| true)
            .1,
        "log is the culprit, with 75% of the growth behind the shortage of space (75.0 MiB within 30 s)."
    );
    let inodes = blame(shortage(900, 0, None), &tenants);
    assert_eq!(inodes.culprit().map(|name| &**name), Some("mail"));
}

#[test]
fn a_small_grower_on_a_volume_that_was_full_already_is_only_a_fact() {
    assert_eq!(kind(90, &[("log", 3, 0)]), "unexplained");
    assert_eq!(kind(149, &[("log", 3, 0)]), "unexplained");
    assert_eq!(kind(0, &[("log", 29, 0)]), "unexplained");
    assert_eq!(kind(90, &[]), "unexplained");
    let (_, text) = blame(shortage(90, 9000, None), &[("log", 3, 0)]).describe(|_| true);
    assert!(text.starts_with("Nobody ") && text.ends_with("log grew most, by 3.0 MiB."));
}

#[test]
fn growth_that_was_not_seen_lowers_the_share_and_is_admitted() {
    let (_, text) = blame(shortage(50, 9000, None), &[("log", 30, 0)]).describe(|_| true);
    assert!(text.contains("with 30% of") && text.ends_with("did not see who took 70%."));
}

#[test]
fn a_crowd_and_the_catch_all_tenants_are_not_named() {
    let names = Vec::from_iter((0..11).map(|index| format!("job{index}")));
    let crowd = Vec::from_iter(names.iter().map(|name| (&**name, 8, 0)));
    assert_eq!(kind(90, &crowd), "shared");
    assert_eq!(kind(90, &crowd[..9]), "culprit");
    for name in ["_other", "_system"] {
        assert_eq!(kind(90, &[(name, 60, 0), ("log", 20, 0)]), "unattributed");
    }
}

#[test]
fn a_volume_without_a_probe_is_not_said_to_have_no_grower() {
    let (verdict, _) = (shortage(90, 9000, None).unwrap()).judge(Level::Emergency, None);
    assert_eq!(verdict.finding, Finding::Unmeasured);
}

#[test]
fn a_tenant_learns_that_there_is_a_culprit_but_no_other_name() {
    for (mib, expected) in [(80, "withheld"), (3, "unexplained")] {
        let blame = blame(shortage(90, 9000, None), &[("secret", mib, 0)]);
        let (kind, text) = blame.describe(|name| name == "alice");
        assert!(kind == expected && !text.contains("secret") && !text.contains("MiB"));
    }
}
