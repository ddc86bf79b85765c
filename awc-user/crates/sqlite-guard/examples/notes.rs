//! Migrates a database, writes to it directly and through the writer task, then meets a refusal.

use awc_sqlite_guard::{Database, Migrations, Settings};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let dir = tempfile::tempdir()?;
    let settings = Settings::new().lock_dir(dir.path().join("locks"));
    let policy = settings.clone().default_reserve_bytes(16 << 20).resolve()?;

    let db = Database::open(dir.path().join("notes.db"), &policy)?;
    db.migrate(&Migrations::new().sql("notes", "CREATE TABLE notes (body TEXT NOT NULL)"))?;
    db.write(|tx| tx.execute("INSERT INTO notes VALUES (?1)", ["written directly"]))?;
    let writer = db.writer()?;
    writer
        .write(|tx| tx.execute("INSERT INTO notes VALUES (?1)", ["awaited"]))
        .await?;

    let notes: Vec<String> =
        db.read(|r| r.query_all("SELECT body FROM notes", [], |row| row.get(0)))?;
    println!("{notes:?}");
    let reserve = policy.reserve_bytes();
    println!("reserve: {} bytes, from {}", reserve.value, reserve.source);

    // No disk has this much free, so this is what a full one looks like.
    let strict = settings.disk_reserve_bytes(u64::MAX).resolve()?;
    if let Err(refusal) = Database::open(dir.path().join("more.db"), &strict) {
        println!("{}: {refusal}", refusal.code());
    }
    Ok(())
}
