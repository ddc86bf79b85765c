//! Precedence, validation and inheritance of settings.

use std::{os::unix::fs::symlink, path::Path};

use assert_matches::assert_matches;
use awc_sqlite_guard::{Database, Error, Policy, Settings, SettingsError, Source};

use crate::{LONG_MS, SHORT_MS, Site, assert_passes, child, child_argument, policy};

const RESERVE: &str = "AWC_SQLITE_DISK_RESERVE_BYTES";
const OLDER: &str = "AWC_DB_FREE_SPACE_FLOOR_BYTES";
const DEADLINE: &str = "AWC_SQLITE_DISK_GUARD_DEADLINE_MS";
const LOCKS: &str = "AWC_VOLUME_LOCK_DIR";

fn base() -> Settings {
    Settings::new().lock_dir("/locks")
}

fn resolve(settings: Settings, env: &[(&str, &str)]) -> Result<Policy, SettingsError> {
    settings.resolve_in(&env.iter().copied().collect())
}

#[test]
fn the_reserve_comes_from_the_first_source_that_has_one() {
    let reserve = |settings, env| {
        let policy = resolve(settings, env).unwrap();
        (policy.reserve_bytes().value, policy.reserve_bytes().source)
    };
    let own = || base().default_reserve_bytes(7);
    assert_eq!(reserve(base(), &[]), (1 << 30, Source::Default));
    let resolved = reserve(own().disk_reserve_bytes(None), &[]);
    assert_eq!(resolved, (7, Source::ApplicationDefault));
    let resolved = reserve(own(), &[(OLDER, "5")]);
    assert_eq!(resolved, (5, Source::Environment(OLDER)));
    let resolved = reserve(own(), &[(RESERVE, "0")]);
    assert_eq!(resolved, (0, Source::Environment(RESERVE)));
    let resolved = reserve(own(), &[(RESERVE, " 5\r\n"), (OLDER, "05")]);
    assert_eq!(resolved, (5, Source::Environment(RESERVE)));
    let resolved = reserve(own().disk_reserve_bytes(0), &[(RESERVE, "5")]);
    assert_eq!(resolved, (0, Source::Key("disk_reserve_bytes")));
}

#[test]
fn the_two_reserve_variables_must_agree_even_when_shadowed() {
    for settings in [base(), base().disk_reserve_bytes(1)] {
        let outcome = resolve(settings, &[(RESERVE, "1"), (OLDER, "2")]);
        assert_matches!(
            outcome,
            Err(SettingsError::ReservesDisagree {
                current: 1,
                older: 2,
                ..
            })
        );
    }
}

#[test]
fn a_bad_variable_is_named_even_when_shadowed() {
    for variable in [RESERVE, OLDER, DEADLINE] {
        for bad in ["", "-1", "1GiB", "1.5", "18446744073709551616"] {
            for settings in [
                base(),
                base().disk_reserve_bytes(1).disk_guard_deadline_ms(500),
            ] {
                let outcome = resolve(settings, &[(variable, bad)]);
                assert_matches!(outcome, Err(SettingsError::Invalid { name, .. }) if name == variable);
            }
        }
    }
}

#[test]
fn the_deadline_has_a_precedence_and_a_range() {
    let deadline = |key: Option<u64>, env: &[(&str, &str)]| {
        let policy = resolve(base().disk_guard_deadline_ms(key), env).ok()?;
        Some((policy.deadline_ms().value, policy.deadline_ms().source))
    };
    assert_eq!(deadline(None, &[]), Some((2000, Source::Default)));
    for ms in [100, 10_000] {
        let resolved = deadline(None, &[(DEADLINE, &ms.to_string())]);
        assert_eq!(resolved, Some((ms, Source::Environment(DEADLINE))));
        let resolved = deadline(Some(ms), &[(DEADLINE, "500")]);
        assert_eq!(resolved, Some((ms, Source::Key("disk_guard_deadline_ms"))));
    }
    for ms in [0, 99, 10_001] {
        assert_eq!(deadline(Some(ms), &[]), None);
        assert_eq!(deadline(Some(500), &[(DEADLINE, &ms.to_string())]), None);
    }
}

#[test]
fn the_lock_directory_skips_empty_values() {
    let mut env = [
        (LOCKS, "/var"),
        ("HOME", "/home"),
        ("USERPROFILE", "/profile"),
    ];
    let resolved = resolve(base(), &env).unwrap();
    assert_eq!(resolved.lock_dir().value, Path::new("/locks"));
    let expected = [
        "/var",
        "/home/.awc/sqlite-volume-locks",
        "/profile/.awc/sqlite-volume-locks",
    ];
    for (place, dir) in expected.into_iter().enumerate() {
        let policy = resolve(Settings::new().lock_dir(""), &env).unwrap();
        assert_eq!(policy.lock_dir().value, Path::new(dir));
        assert_eq!(policy.lock_dir().source, Source::Environment(env[place].0));
        env[place].1 = "";
    }
    let resolved = resolve(Settings::new(), &env);
    assert_eq!(resolved, Err(SettingsError::NoLockDir));
}

#[test]
fn a_relative_lock_directory_is_an_error_and_not_skipped() {
    let fallback = ("USERPROFILE", "/profile");
    for outcome in [
        resolve(Settings::new().lock_dir("locks"), &[fallback]),
        resolve(Settings::new(), &[(LOCKS, "locks"), fallback]),
        resolve(Settings::new(), &[("HOME", "home"), fallback]),
    ] {
        assert_matches!(outcome, Err(SettingsError::RelativeLockDir { .. }));
    }
}

#[test]
fn a_child_process_inherits_the_resolved_policy() {
    if let Some(locks) = child_argument() {
        let policy = Settings::new().default_reserve_bytes(9).resolve().unwrap();
        assert_eq!(policy.reserve_bytes().value, 123);
        assert_eq!(policy.deadline_ms().value, 456);
        return assert_eq!(policy.lock_dir().value, locks);
    }
    let mut command = child("/locks");
    command.env(OLDER, "1").env(DEADLINE, "nonsense");
    let child = policy("/locks".into(), 123, 456)
        .pass_to(&mut command)
        .spawn();
    assert_passes(child.unwrap());
}

#[test]
fn a_sidecar_inherits_the_resolved_policy() {
    let site = Site::new();
    let sidecar = site.open(456).open_sidecar(site.join("data/sidecar"));
    let sidecar = sidecar.unwrap();
    let guard = sidecar.diagnostics().guard.unwrap();
    assert_eq!(guard.policy, site.policy(0, 456));
}

#[test]
fn two_names_for_one_file_must_agree_while_it_is_open() {
    let site = Site::new();
    let first = site.open(LONG_MS);
    symlink(site.path(), site.join("symlink")).unwrap();
    std::fs::hard_link(site.path(), site.join("hard")).unwrap();
    for name in ["symlink", "hard", "data/../data/db"] {
        for (other, differing) in [
            (site.policy(1, LONG_MS), "disk_reserve_bytes"),
            (site.policy(0, SHORT_MS), "disk_guard_deadline_ms"),
            (policy(site.join("elsewhere"), 0, LONG_MS), "lock_dir"),
        ] {
            assert_matches!(
                Database::open(site.join(name), &other),
                Err(Error::Settings(SettingsError::PolicyConflict { key, .. })) if key == differing
            );
        }
    }
    let same_values = Settings::new()
        .default_reserve_bytes(0)
        .lock_dir(site.join("data/../locks"));
    let resolved = resolve(same_values, &[(DEADLINE, "10000")]).unwrap();
    Database::open(site.join("symlink"), &resolved).unwrap();
    drop(first);
    Database::open(site.join("symlink"), &site.policy(1, SHORT_MS)).unwrap();
}

#[test]
#[allow(unsafe_code, reason = "changing the environment is the point")]
fn the_environment_is_read_once() {
    if child_argument().is_none() {
        let child = policy("/locks".into(), 1, 456)
            .pass_to(&mut child("once"))
            .spawn();
        return assert_passes(child.unwrap());
    }
    let first = Settings::new().resolve().unwrap();
    // SAFETY: this process runs one test, and its only other thread is waiting for that test.
    unsafe { std::env::set_var(DEADLINE, "789") };
    assert_eq!(Settings::new().resolve().unwrap(), first);
}
