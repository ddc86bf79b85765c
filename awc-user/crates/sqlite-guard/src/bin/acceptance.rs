//! Shows, on a disposable filesystem, that the guard refuses before SQLite fails and then recovers.
//! It nearly fills that filesystem, so without proof of isolation it writes nothing and exits 77.

use std::{
    env,
    error::Error as StdError,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::ExitCode,
};

use awc_sqlite_guard::{CheckpointMode, Database, Error, Settings};

type Outcome<T = ()> = Result<T, Box<dyn StdError>>;

const NOT_ISOLATED: u8 = 77;
const MIB: u64 = 1 << 20;
const RESERVE: u64 = 32 * MIB;

fn main() -> ExitCode {
    let dir = match isolated_dir() {
        Ok(dir) => dir,
        Err(why) => {
            eprintln!("not run, which is not a pass: {why}");
            eprintln!(
                "usage: awc-sqlite-guard-acceptance DIR, on a disposable 96 to 512 MiB filesystem"
            );
            return NOT_ISOLATED.into();
        }
    };
    let outcome = accept(&dir);
    match outcome.and(fs::remove_dir_all(&dir).map_err(Into::into)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(why) => {
            eprintln!("failed: {why}");
            ExitCode::FAILURE
        }
    }
}

/// Makes a new directory on the filesystem named by the argument, if that is safe to fill.
fn isolated_dir() -> Outcome<PathBuf> {
    let dir = Path::new(&env::args_os().nth(1).ok_or("no directory was given")?).canonicalize()?;
    let device = fs::metadata(&dir)?.dev();
    let protected = ["/", ".", env!("CARGO_MANIFEST_DIR")].map(PathBuf::from);
    for other in protected.into_iter().chain(env::home_dir()) {
        if fs::metadata(&other).is_ok_and(|metadata| metadata.dev() == device) {
            return Err(format!("{dir:?} is on the same filesystem as {other:?}").into());
        }
    }
    let stats = nix::sys::statvfs::statvfs(&dir)?;
    let mib = u128::from(stats.blocks()) * u128::from(stats.fragment_size()) / u128::from(MIB);
    if !(96..=512).contains(&mib) {
        return Err(format!("{dir:?} is on a filesystem of {mib} MiB").into());
    }
    let own = dir.join(format!("acceptance-{}", std::process::id()));
    fs::create_dir(&own)?;
    Ok(own)
}

fn accept(dir: &Path) -> Outcome {
    let settings = Settings::new()
        .disk_reserve_bytes(RESERVE)
        .disk_guard_deadline_ms(100);
    let policy = settings.lock_dir(dir.join("locks")).resolve()?;
    let db = Database::open(dir.join("test.db"), &policy)?;
    db.execute_script("CREATE TABLE t (writes, filler); INSERT INTO t VALUES (0, NULL)")?;
    let update = "UPDATE t SET writes = writes + 1, filler = randomblob(?1)";
    let write = || db.write(|tx| tx.execute(update, [MIB]));
    let count = "SELECT writes FROM t";
    let wal_bytes = || db.diagnostics().wal_bytes.ok_or("the log has no size");

    let admitted = db.read(|held| -> Outcome<u64> {
        held.query_row(count, [], |_| Ok(()))?;
        for admitted in 0..1024 {
            match write() {
                Ok(_) => {}
                Err(
                    refusal @ Error::CapacityRefused {
                        available_bytes, ..
                    },
                ) if admitted > 0 && (RESERVE / 2..=RESERVE).contains(&available_bytes) => {
                    let (bytes, code) = (wal_bytes()?, refusal.code());
                    println!("after {admitted} writes and {bytes} bytes of log: {code}");
                    return Ok(admitted);
                }
                Err(other) => return Err(format!("after {admitted} writes: {other}").into()),
            }
        }
        Err("no write was refused".into())
    })?;

    if db.read(|reader| reader.query_row(count, [], |row| row.get::<_, u64>(0)))? != admitted {
        return Err("the database does not hold exactly the admitted writes".into());
    }
    if !matches!(write(), Err(Error::CapacityRefused { .. })) {
        return Err("a write was not refused before the checkpoint".into());
    }
    if db.checkpointer().checkpoint(CheckpointMode::Truncate)?.busy || wal_bytes()? != 0 {
        return Err("the checkpoint did not empty the log".into());
    }
    write()?;
    println!("passed: writing again after a TRUNCATE checkpoint");
    Ok(())
}
