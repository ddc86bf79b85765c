//! Tests of reading the config file.

use super::*;

const SAMPLE: &str = r#"state_dir = "/srv/awc"

[cache]
min_free_bytes = "50GiB"

[pressure]
relax_after = "2s"

[[tenants]]
name = "build"
cgroups = ["system.slice/runner.service"]
uids = [1001]
"#;

fn values(text: &str) -> Vec<(String, serde_json::Value)> {
    let settings = Config::parse(text).unwrap().settings.get();
    let pair = |setting: &Setting| (setting.key.clone(), setting.value.clone());
    settings.iter().map(pair).collect()
}

fn error(text: &str) -> String {
    let checked = Config::parse(text)
        .and_then(|config| Ok(config.check_volumes(&awc_sys::mounts::MountTable(Vec::new()))?));
    checked.unwrap_err().to_string()
}

#[test]
fn the_sample_sets_what_it_says() {
    let config = Config::parse(SAMPLE).unwrap();
    assert_eq!(config.state_dir, Path::new("/srv/awc"));
    assert_eq!(config.volumes.state_reserve.bytes, Some(50 << 30));
    assert_eq!(config.policy.relax_after, Duration::from_secs(2));
    assert_eq!(config.tenants.get().entries[0].uids, [1001]);
}

#[test]
fn a_file_as_people_save_and_type_it_loads_the_same() {
    let cgroup = "system.slice/runner.service";
    for variant in [
        SAMPLE.replace('\n', "\r\n"),
        format!("\u{feff}{SAMPLE}"),
        SAMPLE.replace("50GiB", " 50 gib").replace("2s", "2 S"),
        SAMPLE.replace("/srv/awc", "/srv//awc/"),
        SAMPLE.replace(cgroup, &format!("/{cgroup}/")),
    ] {
        assert_eq!(values(&variant), values(SAMPLE), "{variant}");
    }
}

#[test]
fn each_error_has_the_line_the_key_and_the_fix() {
    for (text, expected) in [
        (SAMPLE.replace("relax_after", "relax_afer"), "line 7: pressure.relax_afer: unknown key; did you mean pressure.relax_after?"),
        (SAMPLE.replace("[cache]", "[metrics]"), "line 4: metrics.min_free_bytes: unknown key; did you mean cache.min_free_bytes?"),
        (SAMPLE.replace("[cache]", "[Cache]"), "line 3: Cache: unknown key; did you mean cache?"),
        (SAMPLE.replace("uids", "uid"), "line 12: tenants[0].uid: unknown key; did you mean tenants[0].uids?"),
        ("\"cache.min_free_bytes\" = 1".into(), "line 1: cache.min_free_bytes: unknown key"),
        (SAMPLE.replace("50GiB", "1,5G"), "line 4: cache.min_free_bytes: the comma"),
        (SAMPLE.replace("\"2s\"", "2"), "line 7: pressure.relax_after: 2 needs a unit"),
        (SAMPLE.replace("2s", "2h"), "line 7: pressure.relax_after: 7200s is out of range; use 0ns to 3600s"),
        (SAMPLE.replace("/srv/awc", "awc"), "line 1: state_dir: \"awc\" is relative"),
        (SAMPLE.replace("\"build\"", "\"_other\""), "line 10: tenants[0].name: \"_other\" is not a tenant name"),
        (SAMPLE.replace("name = \"build\"", ""), "line 9: tenants[0].name: is missing"),
        (SAMPLE.replace("[[tenants]]", "[tenants]"), "line 9: tenants: write each entry under [[tenants]]"),
        (SAMPLE.replace("1001", "0"), "line 12: tenants[0].uids: root is always the operator"),
        (format!("{SAMPLE}[[tenants]]\nname = \"b\"\nuids = [1001]"), "line 15: tenants[1].uids: 1001 is in tenants[0] too"),
        (SAMPLE.replace("relax_after = \"2s\"", "emergency_free_bytes = \"40G\""), "line 7: pressure.emergency_free_bytes: upper_writes_at_risk_free_bytes (35791394133 bytes) must be above"),
        ("[governor]\nmax_concurrency = 8\noperator_reserve = 8".into(), "line 3: governor.operator_reserve: 8 leaves tenants no slot"),
        ("[governor]\nmax_concurrency = 0".into(), "line 2: governor.max_concurrency: max_concurrency is 0"),
        ("[api]\nmax_connections = 8\nmax_connections_per_tenant = 9".into(), "line 3: api.max_connections_per_tenant: 9 is out of range; use 1 to 8"),
        ("[api]\nmax_buffered_bytes_per_tenant = \"1K\"".into(), "line 2: api.max_buffered_bytes_per_tenant: 1024 bytes is out of range"),
        ("[state]\ndisk_guard_deadline_ms = 5".into(), "line 2: state.disk_guard_deadline_ms: "),
        ("[state]\nwal_max_bytes = \"1M\"\nwal_target_bytes = \"2M\"".into(), "line 3: state.wal_target_bytes: "),
        ("[[volumes]]\npath = \"/absent\"\ncache_eviction_free_bytes = 1\nemergency_free_bytes = 2".into(), "line 4: volumes[0].emergency_free_bytes: cache_eviction_free_bytes (1 bytes) must be above"),
    ] {
        let error = error(&text);
        assert!(error.starts_with(expected), "{error}");
    }
}

#[test]
fn a_file_past_the_limit_is_refused_without_reading_it_all() {
    let error = Config::load(Some(Path::new("/dev/zero"))).unwrap_err();
    assert!(matches!(error, Error::TooLarge));
}
