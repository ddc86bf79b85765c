//! Tests the trimming and expiry of events and the spilling of large payloads to files, with both
//! the SQLite and the memory backend.

use crate::admission::{ALICE, BOB, daemon_with};
use crate::history::*;
use awc_tests::{Process, Sandbox, eventually, eventually_some};
use std::fs;
use std::process::Stdio;

fn on_both_backends(toml: &str, test: impl Fn(&mut Daemon, bool)) {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    for backend in ["sqlite", "memory"] {
        let builder = daemon_with(&format!("history.backend = \"{backend}\"\n{toml}"));
        test(&mut builder.start(&sandbox), backend == "sqlite");
    }
}

#[test]
fn a_stream_trims_alone_and_tells_a_cursor_that_fell_behind() {
    on_both_backends("history.max_messages = 3", |daemon, is_durable| {
        add_notes(daemon, "bob", [note("b")]);
        let first = add_notes(daemon, "alice", [note(1)]);
        let second = add_notes(daemon, "alice", [note(2)]);
        add_notes(daemon, "alice", (3..=5).map(note));
        assert_eq!(notes_of(daemon, ALICE), "3 4 5");
        assert_eq!(notes_of(daemon, BOB), "b");
        eventually("the trimmed are deleted", || {
            stored(daemon, "events") == 4.0
        });
        for (cursor, missed) in [(&first, true), (&second, false)] {
            let page = daemon.awc_as(ALICE, &["events", "--after", cursor]);
            assert_eq!(page["missed"], missed, "{page}");
        }

        daemon.restart();
        let kept = if is_durable { "3 4 5" } else { "" };
        assert_eq!(notes_of(daemon, ALICE), kept);
        add_notes(daemon, "alice", [note(6)]);
        let page = daemon.awc_as(ALICE, &["events", "--after", &second]);
        assert_eq!(items(&page["events"]).last().unwrap()["message"], "6");
        assert_eq!(page["missed"], true);
    });
}

#[test]
fn an_idle_stream_is_deleted_with_nobody_reading_it() {
    let rule = "history.retention = [{ tenant = \"alice\", kind = \"note\", expiry = \"2s\" }]";
    on_both_backends(rule, |daemon, _| {
        add_notes(daemon, "bob", [note("b")]);
        add_notes(daemon, "alice", (1..=2).map(note));
        eventually("only bob's is stored", || stored(daemon, "events") == 1.0);
        assert_eq!(notes_of(daemon, 0), "b");
    });
    on_both_backends("history.idle_expiry = \"1s\"", |daemon, _| {
        add_notes(daemon, "bob", [note("b")]);
        eventually("it has expired", || notes_of(daemon, 0).is_empty());
    });
}

#[test]
fn a_spilled_payload_is_its_tenants_until_it_expires_with_its_reference() {
    let spill = "spill = { threshold_bytes = 1000, expiry = \"5s\" }";
    on_both_backends(spill, |daemon, _| {
        add_notes(daemon, "alice", [heavy_note(10), heavy_note(50_000)]);
        let id = eventually_some("it is spilled", || {
            let id = &events(daemon, ALICE, "note")[1]["spilled"]["id"];
            id.as_str().map(String::from)
        });
        let fetch = |uid| Connection::open(daemon, uid).get(&format!("/v1/payloads/{id}"));
        let payload = daemon.awc_as(ALICE, &["events", "--payload", &id]);
        assert_eq!(payload, heavy_note(50_000)["payload"]);
        assert_eq!(fetch(BOB).status, 404);

        let file = daemon.state_dir().join("history/spill").join(&id);
        assert!(fs::metadata(&file).unwrap().len() > 50_000);
        eventually("its file is deleted", || !file.exists());
        assert_eq!(fetch(ALICE).status, 404);
        let [light, heavy] = &events(daemon, ALICE, "note")[..] else {
            panic!("an event went with the payload");
        };
        assert_eq!(light["payload"], heavy_note(10)["payload"]);
        assert!(heavy["spilled"].is_null() && heavy["payload"].is_null());
    });
}

#[test]
fn a_full_spill_is_counted_and_the_event_stays() {
    let spill = "spill = { threshold_bytes = 1000, max_bytes = \"64KiB\" }";
    on_both_backends(spill, |daemon, _| {
        add_notes(daemon, "alice", [heavy_note(40_000), heavy_note(40_001)]);
        eventually("the second fails", || {
            (daemon.scrape()).sum("awc_history_spill_failures_total", &[]) == 1.0
        });
        assert_eq!(stored(daemon, "spill"), 1.0);
        assert_eq!(notes_of(daemon, ALICE), "heavy heavy");
    });
}

#[test]
fn a_follower_gets_its_own_events_as_they_happen() {
    on_both_backends("", |daemon, _| {
        let mut awc = daemon.client(&["events", "--follow", "--tenant=alice"]);
        let mut follower = Process::spawn(awc.stdout(Stdio::piped()));
        crate::admission::wait_for_use(daemon, "api.max_waiters", 1);
        daemon.awc(&["note", "for bob", "--tenant=bob"]);
        daemon.awc(&["note", "for\x1b[2J alice", "--tenant=alice"]);
        let line = follower.first_line();
        assert!(
            line.contains("[2J alice") && !line.contains('\x1b'),
            "{line:?}"
        );
    });
}
