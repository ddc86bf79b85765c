//! Tests that when an S3 server misbehaves, a reader gets the right bytes, or EIO at the deadline.

mod host {
    use crate::repository::*;
    use awc_tests::{Fault, S3, eventually};
    use std::thread;
    use std::time::{Duration, Instant};

    const PACKS: &str = "/packs/";
    /// How long the store stays down: half of the default `cache.fetch_deadline`.
    const OUTAGE: Duration = Duration::from_secs(30);

    /// The three scenarios share one test, because the S3 server takes seconds to start.
    #[test]
    fn readers_outlast_a_misbehaving_store() {
        let Some(sandbox) = Sandbox::new() else {
            return;
        };
        let Some(s3) = S3::start(&sandbox) else {
            return;
        };
        faults_that_pass(&sandbox, &s3);
        an_outage_past_the_deadline(&sandbox, &s3);
        a_start_while_the_store_is_down(&sandbox, &s3);
    }

    fn faults_that_pass(sandbox: &Sandbox, s3: &S3) {
        let daemon = s3.daemon().config(QUIET).config(ON_DEMAND).start(sandbox);
        let source = tree(sandbox, 0..10, 3);
        s3.proxy.inject(Fault::Busy, "PUT");
        let mounted = &thread::scope(|scope| {
            scope.spawn(|| {
                eventually("the upload is retried", || s3.proxy.matched_requests() >= 3);
                s3.proxy.clear_fault();
            });
            workspace(&daemon, "default", &source, "base")
        });
        read(mounted, 0, 3).unwrap();

        s3.proxy.inject(Fault::IgnoreRange, PACKS);
        read(mounted, 2, 3).unwrap();
        assert!(s3.proxy.matched_requests() > 0);

        for (fault, seed) in [(Fault::ShortBody, 4), (Fault::Busy, 6), (Fault::Down, 8)] {
            s3.proxy.inject(fault, PACKS);
            thread::scope(|scope| {
                let cold = scope.spawn(|| read(mounted, seed, 3));
                eventually("the read is retried", || s3.proxy.matched_requests() >= 5);
                if fault == Fault::Down {
                    thread::sleep(OUTAGE);
                }
                read(mounted, 0, 3).unwrap();
                assert!(!cold.is_finished(), "{fault:?}");
                s3.proxy.clear_fault();
                cold.join().unwrap().unwrap();
            });
        }

        s3.proxy.inject(Fault::FlipBit, PACKS);
        assert_eio(read(mounted, 9, 3));
        s3.proxy.clear_fault();
        (0..10).for_each(|seed| read(mounted, seed, 3).unwrap());
        daemon.awc(&["verify", "base"]);
        // The cache must hold exactly the snapshot's blocks, with none of them corrupt.
        let blocks = daemon.awc(&["prefetch", "base"])["blocks"].take();
        assert_eq!(
            files(&daemon.state_dir().join("cache/objects")).len(),
            blocks
        );
        assert_eq!(cache_figure(&daemon, "default", "/corrupt_objects"), 0);
    }

    fn an_outage_past_the_deadline(sandbox: &Sandbox, s3: &S3) {
        let mut daemon = s3.daemon().config(QUIET).config(ON_DEMAND).start(sandbox);
        let mounted = &workspace(&daemon, "hasty", &tree(sandbox, 0..3, 3), "base");
        read(mounted, 0, 3).unwrap();
        // Shorten the deadline only now, because on a busy machine the set-up above can take over 2
        // s.
        let config = fs::read_to_string(daemon.config_file()).unwrap();
        fs::write(
            daemon.config_file(),
            format!("cache.fetch_deadline = \"2s\"\n{config}"),
        )
        .unwrap();
        assert!(daemon.terminate().success());
        daemon.restart();
        s3.proxy.inject(Fault::Down, "");
        let began = Instant::now();
        thread::scope(|scope| {
            let cold = scope.spawn(|| read(mounted, 2, 3));
            let error = failure(
                &mut daemon.client(&["--tenant", "hasty", "verify", "base"]),
                1,
            );
            assert_eq!(error["code"], "UNAVAILABLE");
            while !cold.is_finished() {
                read(mounted, 0, 3).unwrap();
                thread::sleep(Duration::from_millis(50));
            }
            assert_eio(cold.join().unwrap());
        });
        assert!(began.elapsed() >= Duration::from_secs(2));
        assert!(
            daemon
                .scrape()
                .sum("awc_refusals_total", &[("limit", "cache.fetch_deadline")])
                >= 2.0
        );
        s3.proxy.clear_fault();
        eventually("cold reads are back", || read(mounted, 2, 3).is_ok());
    }

    fn a_start_while_the_store_is_down(sandbox: &Sandbox, s3: &S3) {
        s3.proxy.inject(Fault::Down, "");
        let daemon = s3.daemon().config(QUIET).start(sandbox);
        assert_eq!(s3.proxy.matched_requests(), 0);
        s3.proxy.clear_fault();
        assert_eq!(snapshot_names(&daemon), ["base"]);
    }
}
