//! What the guard adds to a one-row transaction, and how many writes the writer task commits.
//! The two sides alternate one transaction at a time, so that drift in the disk falls on both.

use std::{collections::VecDeque, path::Path, time::Instant};

use awc_sqlite_guard::{
    Database, Options, Policy, Settings, Synchronous,
    rusqlite::{Connection, TransactionBehavior},
};

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

const SCHEMA: &str = "CREATE TABLE events (id INTEGER PRIMARY KEY, body TEXT)";
const INSERT: &str = "INSERT INTO events (body) VALUES (?1)";
const BODY: &str = "tenant=build kind=progress phase=upload done=1048576 total=73400320";
/// Long enough for the log to reach its working size, after which commits stop growing the file.
const WARM_UP: usize = 1500;
const ROUNDS: usize = 5000;
const EVENTS: u32 = 100_000;
const IN_FLIGHT: usize = 1000;

fn main() -> Outcome {
    // Not the system's temporary directory, which may be in memory and sync for free.
    let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let settings = Settings::new().disk_reserve_bytes(1 << 20);
    let policy = settings.lock_dir(dir.path().join("locks")).resolve()?;
    row(["what", "ours", "peer", "ratio", "target", "result"]);
    compare(dir.path(), &policy, Synchronous::Full, "FULL", Some(1.15))?;
    compare(dir.path(), &policy, Synchronous::Normal, "NORMAL", None)?;
    throughput(dir.path(), &policy)
}

fn row([what, ours, peer, ratio, target, result]: [&str; 6]) {
    println!("{what:<56}  {ours:>10}  {peer:>10}  {ratio:>6}  {target:>10}  {result}");
}

fn verdict(met: bool) -> &'static str {
    if met { "met" } else { "missed" }
}

fn compare(
    dir: &Path,
    policy: &Policy,
    level: Synchronous,
    name: &str,
    target: Option<f64>,
) -> Outcome {
    let ours = Options::new()
        .synchronous(level)
        .open(dir.join(format!("ours-{name}.db")), policy)?;
    ours.execute_script(SCHEMA)?;
    let mut peer = Connection::open(dir.join(format!("peer-{name}.db")))?;
    peer.execute_batch(&format!(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = {name}; {SCHEMA}"
    ))?;

    let mut micros = [Vec::new(), Vec::new()];
    for round in 0..WARM_UP + ROUNDS {
        for side in [round % 2, 1 - round % 2] {
            let started = Instant::now();
            if side == 0 {
                ours.write(|tx| tx.execute(INSERT, [BODY]))?;
            } else {
                let tx = peer.transaction_with_behavior(TransactionBehavior::Immediate)?;
                tx.prepare_cached(INSERT)?.execute([BODY])?;
                tx.commit()?;
            }
            if round >= WARM_UP {
                micros[side].push(started.elapsed().as_secs_f64() * 1e6);
            }
        }
    }
    let [ours, peer] = micros.map(|mut samples| {
        samples.sort_by(f64::total_cmp);
        samples[ROUNDS / 2]
    });
    row([
        &format!("guarded one-row transaction, synchronous={name}, median"),
        &format!("{ours:.1} us"),
        &format!("{peer:.1} us"),
        &format!("{:.2}x", ours / peer),
        &target.map_or("-".into(), |target| format!("<= {target}x")),
        target.map_or("reported", |target| verdict(ours / peer <= target)),
    ]);
    Ok(())
}

fn throughput(dir: &Path, policy: &Policy) -> Outcome {
    let db = Database::open(dir.join("batched.db"), policy)?;
    db.execute_script(SCHEMA)?;
    let writer = db.writer()?;
    let mut pending = VecDeque::new();
    let started = Instant::now();
    for _ in 0..EVENTS {
        pending.push_back(writer.submit(|tx| tx.execute(INSERT, [BODY]))?);
        if pending.len() == IN_FLIGHT {
            pending.pop_front().map(|write| write.wait()).transpose()?;
        }
    }
    let mut pending = pending.into_iter();
    pending.try_for_each(|write| write.wait().map(drop))?;
    let rate = f64::from(EVENTS) / started.elapsed().as_secs_f64();
    let what = "writer task, one-row writes, synchronous=FULL";
    row([
        what,
        &format!("{rate:.0}/s"),
        "-",
        "-",
        ">= 20000/s",
        verdict(rate >= 20_000.0),
    ]);
    Ok(())
}
