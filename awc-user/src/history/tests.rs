//! Each test runs against a database on disk and one in memory, with a clock that the test sets.

use std::{borrow::Cow, collections::VecDeque, sync::Arc};

use awc_sqlite_guard::Database;
use proptest::{prelude::*, test_runner::RngSeed};

use super::*;
use crate::config::Config;

const START: u64 = 1_000_000_000_000;

struct Fixture {
    recorder: Recorder,
    db: RecordDb,
    now: u64,
    _directory: tempfile::TempDir,
}

fn on_both_backends(toml: &str, test: impl Fn(&mut Fixture)) {
    let settings = Config::parse(toml).unwrap().history;
    for in_memory in [false, true] {
        let directory = tempfile::tempdir().unwrap();
        let guard = awc_sqlite_guard::Settings::new().disk_reserve_bytes(0);
        let policy = guard.lock_dir(directory.path()).resolve().unwrap();
        let database = match in_memory {
            true => Database::open_in_memory(),
            false => (crate::state::database_options())
                .synchronous(awc_sqlite_guard::Synchronous::Normal)
                .open(directory.path().join("events.db"), &policy),
        };
        let (shared, most) = (Arc::new(settings.clone()), settings.max_bytes);
        test(&mut Fixture {
            db: RecordDb::open(database.unwrap(), shared, most, 1).unwrap(),
            recorder: Recorder::new(&settings),
            now: START,
            _directory: directory,
        });
    }
}

impl Fixture {
    fn add(&self, tenant: &str, kind: Kind, count: usize) -> Vec<u64> {
        let record = Record {
            at: self.now,
            ..Record::new(tenant, kind, "action", "message")
        };
        let add = |_| self.recorder.try_record(record.clone()).unwrap();
        (0..count).map(add).collect()
    }

    /// Leaves the records in the queue too, as a crash just after the commit would.
    fn store(&self) {
        let queued: Vec<_> = self.recorder.lock().queue.after(0).cloned().collect();
        let batch: Vec<_> = queued.iter().map(|record| &**record).collect();
        let stored = self.db.append(&batch, self.now, |one| Cow::Borrowed(one));
        stored.unwrap();
    }

    fn commit(&self) {
        self.store();
        self.recorder.lock().queue.remove(|_| true);
    }

    /// Returns the sequence numbers of a tenant's events after the cursor, and the `missed` flag.
    fn read(&self, tenant: &str, mut after: u64) -> (Vec<u64>, bool) {
        let wanted = Selection {
            tenants: Some(vec![tenant.into()]),
            kinds: Kind::EVENTS.into(),
        };
        let (mut seqs, mut missed) = (Vec::new(), false);
        loop {
            let page =
                reader::page(&self.recorder, Some(&self.db), &wanted, after, self.now).unwrap();
            seqs.extend(page.records.iter().map(|record| record.seq));
            (after, missed) = (page.next, missed | page.missed);
            if !page.has_more {
                return (seqs, missed);
            }
        }
    }

    fn stored(&self, kind: Kind) -> u64 {
        self.db.stats().unwrap().kinds.get(&kind).unwrap().0
    }
}

#[test]
fn a_cursor_is_told_only_if_it_fell_behind() {
    on_both_backends("history.max_messages = 3", |fixture| {
        let own = fixture.add("a", Kind::Note, 5);
        let other = fixture.add("b", Kind::Note, 2);
        fixture.commit();
        assert_eq!(fixture.read("a", own[0]), (own[2..].to_vec(), true));
        assert_eq!(fixture.read("a", own[1]), (own[2..].to_vec(), false));
        assert_eq!(fixture.read("b", own[0]), (other, false));
    });
}

#[test]
fn pages_merge_streams_and_the_queue_with_nothing_twice() {
    on_both_backends("history.max_messages = 1000", |fixture| {
        let mut seqs = Vec::new();
        for (round, kind) in (0..6).zip([Kind::Note, Kind::State].into_iter().cycle()) {
            seqs.extend(fixture.add("a", kind, 200));
            match round {
                0 | 1 => fixture.commit(),
                2 | 3 => fixture.store(),
                _ => {}
            }
            assert_eq!(fixture.read("a", 1), (seqs.clone(), false));
        }
    });
}

#[test]
fn an_append_refreshes_a_stream_and_does_not_revive_one() {
    on_both_backends("", |fixture| {
        let mut seqs = Vec::new();
        for _ in 0..3 {
            seqs.extend(fixture.add("a", Kind::Note, 1));
            fixture.commit();
            fixture.now += 899_999;
        }
        assert_eq!(fixture.read("a", 1), (seqs, false));
        fixture.now += 1;
        assert_eq!(fixture.read("a", 1), (vec![], true));
        assert_eq!(fixture.stored(Kind::Note), 3);
        let fresh = fixture.add("a", Kind::Note, 1);
        fixture.commit();
        assert_eq!(fixture.read("a", 1), (fresh, true));
        assert_eq!(fixture.stored(Kind::Note), 1);
    });
}

#[test]
fn incidents_expire_one_by_one_and_are_swept_when_due() {
    on_both_backends("history.incident_retention = \"16s\"", |fixture| {
        fixture.add("a", Kind::Incident, 2);
        fixture.now += 10_000;
        let later = fixture.add("a", Kind::Incident, 1);
        fixture.commit();
        assert_eq!(fixture.db.stats().unwrap().sweep_at, Some(START + 17_000));
        fixture.now += 6_000;
        assert_eq!(fixture.read("a", 1), (later, true));
        fixture.db.sweep(fixture.now).unwrap();
        assert_eq!(fixture.stored(Kind::Incident), 1);
        fixture.db.sweep(fixture.now + 10_000).unwrap();
        assert_eq!(fixture.db.stats().unwrap().sweep_at, None);
    });
}

#[test]
fn the_most_particular_rule_sets_each_part_of_a_retention() {
    let toml = r#"history.retention = [
        {kind = "note", max_messages = 2, expiry = "1h"},
        {tenant = "a", max_messages = 3},
        {tenant = "a", kind = " Error", max_messages = 4}]"#;
    let settings = Config::parse(toml).unwrap().history;
    for (tenant, kind, messages, seconds) in [
        ("b", Kind::Note, 2, 3600),
        ("b", Kind::Error, 100, 900),
        ("a", Kind::Note, 3, 3600),
        ("a", Kind::Error, 4, 900),
        ("a", Kind::Incident, 10_000, 604_800),
        ("a", Kind::Change, 100_000, 7_776_000),
    ] {
        let found = settings.retention(tenant, kind);
        assert_eq!(found.max_messages, messages);
        assert_eq!(found.lifetime.as_secs(), seconds);
    }
}

#[test]
fn past_its_size_the_largest_routine_stream_gives_way() {
    let toml = "history = {max_bytes = \"32KiB\", max_messages = 1000}";
    on_both_backends(toml, |fixture| {
        let incidents = fixture.add("a", Kind::Incident, 150);
        let modest = fixture.add("b", Kind::Note, 9);
        fixture.add("c", Kind::Note, 1000);
        fixture.commit();
        assert_eq!(fixture.read("a", 1).0, incidents);
        assert_eq!(fixture.read("b", 1).0, modest);
        let kinds = fixture.db.stats().unwrap().kinds;
        let bytes: u64 = kinds.values().map(|held| held.1).sum();
        assert!((30 << 10..=32 << 10).contains(&bytes), "{bytes}");
    });
}

#[test]
fn roll_ups_add_up_and_a_retired_tenant_is_not_counted_twice() {
    on_both_backends("", |fixture| {
        let counters = |rows: &[(&str, u64)]| {
            let totals = |&(name, mib): &(&str, u64)| (name.into(), Totals([mib << 20; 7]));
            ByTenant::from_iter(rows.iter().map(totals))
        };
        let mut rolled_up = RolledUp::default();
        for rows in [[("job", 2)], [("job", 5)], [("_other", 6)]] {
            rolled_up.roll_up(&fixture.recorder, &counters(&rows), false);
            fixture.commit();
        }
        let sums = fixture.db.database.read(|reader| usage::sum(reader, 0));
        assert_eq!(sums.unwrap(), counters(&[("job", 5), ("_other", 1)]));
    });
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn streams_behave_as_bounded_queues_that_expire_when_idle(
        steps in prop::collection::vec((0..2usize, 0..4usize, 0..7000u64, any::<bool>()), 1..30),
    ) {
        on_both_backends("history = {max_messages = 5, idle_expiry = \"10s\"}", |fixture| {
            let mut model = [(); 2].map(|()| (VecDeque::new(), 0, false));
            for &(tenant, count, pause, sweeps) in &steps {
                let (kept, last_at, _) = &mut model[tenant];
                kept.extend(fixture.add(&tenant.to_string(), Kind::Note, count));
                *last_at = if count > 0 { fixture.now } else { *last_at };
                fixture.commit();
                fixture.now += pause;
                if sweeps {
                    fixture.db.sweep(fixture.now).unwrap();
                }
                for (tenant, (kept, last_at, has_lost)) in model.iter_mut().enumerate() {
                    let room = if fixture.now >= *last_at + 10_000 { 0 } else { 5 };
                    *has_lost |= kept.drain(..kept.len().saturating_sub(room)).count() > 0;
                    assert_eq!(fixture.read(&tenant.to_string(), 1), (kept.clone().into(), *has_lost));
                }
            }
        });
    }
}
