//! Tests each limit on fetches from the store, by holding requests at the proxy and counting them.

mod host {
    use crate::repository::*;
    use awc_tests::{Fault, Process, S3, eventually};
    use std::thread;
    use std::time::{Duration, Instant};

    const FILES: u64 = 12;

    /// The scenarios share one test, because the S3 server takes seconds to start.
    #[test]
    fn every_bound_holds_and_a_cold_scan_starves_nobody() {
        let Some(sandbox) = Sandbox::new() else {
            return;
        };
        let Some(s3) = S3::start(&sandbox) else {
            return;
        };
        let start = |keys: &str| {
            s3.daemon()
                .config(QUIET)
                .config(ON_DEMAND)
                .config(&String::from_iter(
                    keys.lines().map(|key| format!("cache.{key}\n")),
                ))
                .start(&sandbox)
        };
        let source = tree(&sandbox, 0..FILES, 2);

        let daemon = start(
            "max_remote_fetches = 4\nmax_remote_fetches_per_tenant = 3\nmax_queued_misses = 4",
        );
        let other = workspace(&daemon, "other", &source, "base");
        daemon.awc(&[
            "--tenant",
            "scanner",
            "import",
            text(&source),
            "--name",
            "base",
        ]);
        hold_a_scan(&s3, &daemon, 3, || {
            let refused = || daemon.scrape().sum("awc_fetch_queued_refused_total", &[]);
            eventually("the queue overflows", || refused() > 0.0);
            assert_eq!(used(&daemon, "cache.max_queued_misses"), 4);
            (0..3).for_each(|seed| read(&other, seed, 2).unwrap());
        });
        hold_a_scan(&s3, &start("max_remote_fetches = 2"), 2, || {});
        hold_a_scan(&s3, &start("max_bytes_in_flight = \"1MiB\""), 1, || {});

        // Fetches of names and manifests pass the limiter too. Their size is not known in advance,
        // so each reserves `default_size_reservation`.
        let daemon = start("max_bytes_in_flight = \"8MiB\"\ndefault_size_reservation = \"4MiB\"");
        s3.proxy.inject(Fault::Hold, "/names/");
        let verify =
            || Process::spawn(&mut daemon.client(&["--tenant", "other", "verify", "base"]));
        let clients = [(); 3].map(|()| verify());
        eventually("the third waits", || {
            used(&daemon, "cache.max_queued_misses") == 1 && s3.proxy.matched_requests() == 2
        });
        assert_eq!(used(&daemon, "cache.max_bytes_in_flight"), 8 * MIB);
        drop(clients);
        eventually("clients that left hold nothing", || {
            used(&daemon, "cache.max_remote_fetches") == 0
        });
        s3.proxy.clear_fault();

        let daemon = start("max_prefetch_fetches = 1");
        daemon.awc(&["--tenant", "other", "prefetch", "base"]);
        assert!(
            daemon
                .scrape()
                .sum("awc_fetch_prefetch_throttled_total", &[])
                > 0.0
        );

        let daemon = start("max_fetch_bytes_per_second_per_tenant = \"12MiB\"");
        let began = Instant::now();
        daemon.awc(&["--tenant", "other", "verify", "base"]);
        assert!(
            began.elapsed() >= Duration::from_secs(1),
            "24 MiB, of which 12 are the burst"
        );
    }

    /// Reads all files at once while the proxy holds every request for a pack. Checks that exactly
    /// `most` requests arrive, and calls `meanwhile` before it releases them.
    fn hold_a_scan(s3: &S3, daemon: &Daemon, most: u64, meanwhile: impl FnOnce()) {
        let mounted = &mount(daemon, "scanner", "base");
        for seed in 0..FILES {
            File::open(mounted.join(seed.to_string())).unwrap();
        }
        s3.proxy.inject(Fault::Hold, "/scanner/packs/");
        thread::scope(|scope| {
            for seed in 0..FILES {
                scope.spawn(move || read(mounted, seed, 2).unwrap());
            }
            eventually("the rest wait", || {
                s3.proxy.matched_requests() >= most && used(daemon, "cache.max_queued_misses") >= 4
            });
            assert_eq!(s3.proxy.matched_requests(), most);
            meanwhile();
            assert_eq!(
                daemon.scrape().value("awc_fetch_in_flight", &[]),
                Some(most as f64)
            );
            s3.proxy.clear_fault();
        });
        daemon.awc(&["--tenant", "scanner", "rm", "base"]);
    }
}
