//! Tests that the daemon starts, serves and recovers by itself when its state volume is full or
//! hung.

use crate::admission::{assert_refusals, compact, daemon_with, refused, wait_for_database};
use awc_tests::{Daemon, Fs, MIB, NOBODY, Process, Sandbox, Volume, eventually, eventually_some};
use serde_json::Value;
use std::fs::{self, File};
use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::os::unix::process::CommandExt;

fn small_volume(sandbox: &Sandbox) -> Volume {
    (Volume::builder(Fs::Ext4, 64 * MIB).mkfs_options(&["-N", "64"])).mount(sandbox)
}

fn start_on(sandbox: &Sandbox, volume: &Volume) -> Daemon {
    daemon_with("")
        .state_dir(volume.path().join("var/state"))
        .start(sandbox)
}

fn take_all_bytes(volume: &Volume) {
    assert_eq!(volume.fill_to(0), 0);
}

fn take_all_inodes(volume: &Volume) {
    let create = |number| File::create(volume.path().join(format!("filler{number}"))).err();
    assert_eq!(
        (0..1000).find_map(create).unwrap().kind(),
        ErrorKind::StorageFull
    );
}

fn give_back(volume: &Volume) {
    let entries = fs::read_dir(volume.path()).unwrap().map(Result::unwrap);
    let fillers = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with("filler"));
    fillers.for_each(|entry| fs::remove_file(entry.path()).unwrap());
    volume.sync();
}

fn assert_serves(daemon: &Daemon, state: &str) {
    wait_for_database(daemon, state);
    let scrape = daemon.scrape();
    assert_eq!(
        scrape.value("awc_database_state", &[("state", state)]),
        Some(1.0)
    );
    assert!(scrape.sum("awc_host_disk_pressure_state", &[]) >= 3.0);
}

fn assert_recovers(daemon: &Daemon, volume: &Volume) {
    give_back(volume);
    wait_for_database(daemon, "ready");
    assert_eq!(compact(daemon, "", "after", "{}").reply().status, 200);
}

fn assert_second_daemon_is_refused(sandbox: &Sandbox, first: &Daemon) {
    let mut second = daemon_with("").state_dir(first.state_dir()).spawn(sandbox);
    assert_eq!(second.wait().code(), Some(1));
    assert!(second.log().contains("already running"), "{}", second.log());
}

#[test]
fn a_first_start_needs_neither_bytes_nor_inodes() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    for exhaust in [take_all_bytes, take_all_inodes] {
        let volume = small_volume(&sandbox);
        exhaust(&volume);
        let daemon = start_on(&sandbox, &volume);
        assert_serves(&daemon, "unavailable");
        assert!(!daemon.state_dir().exists());
        let reply = compact(&daemon, "", "", "{}").reply();
        assert!(
            reply.status == 503 && reply.body.to_string().contains("No space"),
            "{reply:?}"
        );
        assert_second_daemon_is_refused(&sandbox, &daemon);
        assert_recovers(&daemon, &volume);
        assert_second_daemon_is_refused(&sandbox, &daemon);
    }
}

#[test]
fn with_no_free_byte_writes_are_refused_and_reads_go_on() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let volume = small_volume(&sandbox);
    let daemon = start_on(&sandbox, &volume);
    let first = compact(&daemon, "", "before", "{}").reply().body;
    take_all_bytes(&volume);
    drop(daemon);
    take_all_bytes(&volume);

    let daemon = start_on(&sandbox, &volume);
    assert_serves(&daemon, "refusing");
    assert_eq!(compact(&daemon, "", "before", "{}").reply().body, first);
    let error = refused(
        compact(&daemon, "", "new", "{}").reply(),
        429,
        "state.disk_reserve_bytes",
    );
    let emergency = daemon.awc(&["status"])["volumes"][0]["thresholds_bytes"][4].take();
    assert_eq!(error["value"], emergency.as_u64().unwrap() / 2);
    assert_eq!(error["cause"], "sqlite_capacity_refused");
    daemon.awc(&["state", "compact", "--checkpoint-only"]);
    assert_refusals(&daemon, &[("state.disk_reserve_bytes", 1)]);
    assert_recovers(&daemon, &volume);
}

#[test]
fn a_start_needs_no_room_for_an_index_of_the_log() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let volume = (Volume::builder(Fs::Ext4, 64 * MIB).mkfs_options(&["-b1024"])).mount(&sandbox);
    let mut daemon = start_on(&sandbox, &volume);
    let first = compact(&daemon, "", "before", "{}").reply().body;
    assert!(daemon.terminate().success());
    fs::remove_file(daemon.state_dir().join("db/state.db-shm")).ok();
    // Leave enough for SQLite to extend a `-shm` file, which takes one block for each page, but too
    // little to fill that file.
    assert!((12 << 10..24 << 10).contains(&volume.fill_to(16 << 10)));
    daemon.restart();
    assert_serves(&daemon, "refusing");
    assert_eq!(compact(&daemon, "", "before", "{}").reply().body, first);
}

#[test]
fn with_no_free_inode_an_existing_database_still_works() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let volume = small_volume(&sandbox);
    let mut daemon = start_on(&sandbox, &volume);
    wait_for_database(&daemon, "ready");
    assert!(daemon.terminate().success());
    take_all_inodes(&volume);
    let daemon = start_on(&sandbox, &volume);
    assert_serves(&daemon, "ready");
    assert_eq!(compact(&daemon, "", "key", "{}").reply().status, 200);
}

#[test]
fn with_no_room_for_the_socket_the_operator_still_gets_status() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let volume = small_volume(&sandbox);
    take_all_inodes(&volume);
    let (state_dir, socket) = (
        volume.path().join("state"),
        volume.path().join("run/socket"),
    );
    let config = sandbox.path().join("config");
    let toml = format!(
        "state_dir = {state_dir:?}\nsocket = {socket:?}\nmetrics.listen = \"127.0.0.1:0\"\npressure.volumes = []"
    );
    fs::write(&config, toml).unwrap();
    let _daemon = Process::spawn(
        sandbox
            .program("awcd")
            .arg("--config")
            .arg(config)
            .env("AWC_LOG", "off"),
    );
    let awc = |uid, args: &[&str]| {
        let mut awc = sandbox.program("awc");
        let output = awc
            .env("AWC_SOCKET", &socket)
            .arg("--json")
            .args(args)
            .uid(uid)
            .output()
            .unwrap();
        serde_json::from_slice::<Value>(&[output.stdout, output.stderr].concat()).unwrap()
    };
    let status = eventually_some("status is served", || {
        Some(awc(0, &["status"])).filter(|status| status["state"].is_string())
    });
    assert!(!socket.exists());
    let mut metrics = TcpStream::connect(status["metrics_address"].as_str().unwrap()).unwrap();
    metrics.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    let mut text = String::new();
    metrics.read_to_string(&mut text).unwrap();
    assert!(text.contains("awc_host_disk_pressure_state"));
    for answer in [
        awc(NOBODY, &["status"]),
        awc(0, &["tenants"]),
        awc(0, &["state", "compact"]),
    ] {
        assert!(
            answer["error"]["message"]
                .to_string()
                .contains("cannot create its socket"),
            "{answer}"
        );
    }

    give_back(&volume);
    eventually("everything works", || {
        awc(0, &["state", "compact"])["log_emptied"] == true
    });
    assert!(socket.exists());
}

#[test]
fn a_hung_disk_holds_up_neither_the_start_nor_status() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let volume = Volume::builder(Fs::Ext4, 64 * MIB).slow().mount(&sandbox);
    fs::create_dir_all(volume.path().join("var/state")).unwrap();
    volume.hang();
    let daemon = start_on(&sandbox, &volume);
    eventually("the ladder sees the database's own I/O hang", || {
        let status = daemon.awc(&["status"]);
        assert_eq!(status["database"]["state"], "opening");
        status["volumes"][0]["state"] != "NORMAL"
            && status["database"]["reading_age_seconds"].as_f64() > Some(2.0)
    });
    assert_eq!(
        daemon
            .scrape()
            .value("awc_database_state", &[("state", "opening")]),
        Some(1.0)
    );
    daemon.awc(&["limits"]);
    volume.set_delay(std::time::Duration::ZERO);
    wait_for_database(&daemon, "ready");
}
