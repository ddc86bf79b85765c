//! Ordinary work on a volume that stays at level 3: a build, a database and a rotated log. Each
//! writes many times the volume's free space and gives it back, so none should be stopped.

use crate::{Daemon, Fs, Job, MIB, Sandbox, Volume, tool};
use std::{fmt, fs};

/// Level 3 lasts from this much free space down to two thirds of it.
const RESERVE: u64 = 192 * MIB;
/// The work holds up to about 35 MiB of this at any time.
const FREE_AT_FIRST: u64 = 184 * MIB;
const FREE_AFTER_A_CORRECTION: u64 = 160 * MIB;

const BUILD: &str = r#"
    export TMPDIR=$PWD
    for n in 1 2 3 4; do echo "char table$n[1 << 20] = {$n};" > table$n.c; done
    echo 'extern char table4[]; int main(void) { return table4[0] - 4; }' > main.c
    printf '%s\n' 'OBJECTS = main.o table1.o table2.o table3.o table4.o' \
        'check: main tables.a; ./main' \
        'main: $(OBJECTS)' \
        'tables.a: $(OBJECTS); ar rcs $@ $^' \
        'clean: ; rm main tables.a $(OBJECTS)' > Makefile
    while :; do
        make -s check
        make -s clean
        echo round
        sleep 0.1
    done"#;

const DATABASE: &str = r#"
    sqlite3 db 'create table events(id integer primary key, body)'
    churn='insert into events(body) select randomblob(2000) from generate_series(1, 1000);
        delete from events where id <= (select max(id) - 2000 from events);
        update events set body = randomblob(2000) where id % 7 = 0;'
    while :; do
        sqlite3 -bail db "pragma journal_mode = wal; $churn $churn" > /dev/null
        sqlite3 -bail db "pragma journal_mode = delete; $churn vacuum" > /dev/null
        echo round
        sleep 0.2
    done"#;

/// Rotates one log by renaming and compressing it, and another by copying and truncating it.
const LOGS: &str = r#"
    touch access.log.1.gz
    exec 3>> error.log
    while :; do
        yes 'GET /index.html 200' | head -c 3M >> access.log
        mv access.log.1.gz access.log.2.gz
        mv access.log access.log.1
        gzip -1 access.log.1
        yes 'upstream timed out' | head -c 1M >&3
        cp error.log error.log.1
        truncate -s 0 error.log
        echo round
        sleep 0.1
    done"#;

const TENANTS: [(&str, &str); 3] = [("build", BUILD), ("database", DATABASE), ("logs", LOGS)];

/// The three workloads, each as a tenant that may be frozen, with their daemon and volume.
pub struct SteadyWork {
    jobs: Vec<Job>,
    daemon: Daemon,
    volume: Volume,
    readings: u32,
    readings_at_level_3: u32,
}

/// What has happened to a [`SteadyWork`] so far.
#[derive(Debug)]
pub struct SteadyReport {
    /// How many times a tenant was frozen or paused.
    pub stops: f64,
    /// The rounds that the build, the database and the logs have each finished.
    pub rounds: Vec<usize>,
    /// The bytes that the three have written to the page cache.
    pub dirtied_bytes: f64,
    /// The share of the readings in which the daemon had the volume at level 3 or above.
    pub share_at_level_3: f64,
}

impl SteadyWork {
    /// Fills a new volume to level 3, and then starts the daemon and the work.
    pub fn start(sandbox: &Sandbox, fs: Fs) -> Self {
        let volume = Volume::new(sandbox, fs, 1024 * MIB);
        volume.fill_to(FREE_AT_FIRST);
        let cgroup = |tenant| sandbox.cgroup(&format!("{}/{tenant}", fs.name()));
        let mut builder = Daemon::builder().watch(&[&volume]).ignore_stall();
        builder = builder.reserve(&volume, RESERVE);
        for (tenant, _) in TENANTS {
            builder = builder
                .tenant(tenant, &cgroup(tenant))
                .config("freeze = true");
        }
        let daemon = builder.start(sandbox);
        daemon.wait_for_level(&volume, "NEW_MOUNTS_DISABLED");
        let start = |(tenant, script)| {
            let dir = volume.path().join(tenant);
            fs::create_dir(&dir).unwrap();
            let mut sh = tool("sh");
            sh.args(["-ec", script]).current_dir(dir);
            Job::start(sandbox, cgroup(tenant).enter_before_exec(&mut sh))
        };
        Self {
            jobs: TENANTS.map(start).into(),
            daemon,
            volume,
            readings: 0,
            readings_at_level_3: 0,
        }
    }

    /// Takes one reading, and fills the volume further if it has fallen below level 3. Call it a few
    /// times a second. It fails if a workload has ended.
    #[track_caller]
    pub fn hold_at_level_3(&mut self) {
        for (job, (tenant, _)) in self.jobs.iter_mut().zip(TENANTS) {
            assert_eq!(job.process.exited(), None, "{tenant} failed");
        }
        let entry = self.daemon.volume(self.volume.name());
        let free = entry["free_bytes"].as_u64().unwrap();
        self.readings += 1;
        self.readings_at_level_3 += u32::from(free <= RESERVE);
        // Space is never given back, because that would hide a daemon that sees it leak away.
        if free > RESERVE {
            self.volume.fill_to(FREE_AFTER_A_CORRECTION);
        }
    }

    /// Reads the daemon's counters and the workloads' progress.
    pub fn report(&self) -> SteadyReport {
        let scrape = self.daemon.scrape();
        let dirtied = TENANTS.map(|(tenant, _)| scrape.usage(tenant, &self.volume).dirtied);
        let stops = ["freeze", "pause"].map(|action| self.daemon.containment_actions(action));
        SteadyReport {
            stops: stops.iter().sum(),
            rounds: self.jobs.iter().map(|job| job.count("round")).collect(),
            dirtied_bytes: dirtied.iter().sum(),
            share_at_level_3: f64::from(self.readings_at_level_3) / f64::from(self.readings),
        }
    }
}

impl SteadyReport {
    /// Whether each workload has run, and together they have written more than the volume had free.
    pub fn has_done_enough(&self) -> bool {
        self.rounds.iter().all(|&rounds| rounds >= 3) && self.dirtied_bytes > RESERVE as f64
    }

    /// Whether nobody was stopped, in a run that was a fair trial.
    pub fn is_as_promised(&self) -> bool {
        self.stops == 0.0 && self.has_done_enough() && self.share_at_level_3 > 0.9
    }
}

impl fmt::Display for SteadyReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} freezes or pauses ({:.0} MiB written, {:?} rounds, at level 3 for {:.0}% of the time)",
            self.stops,
            self.dirtied_bytes / MIB as f64,
            self.rounds,
            self.share_at_level_3 * 100.0
        )
    }
}
