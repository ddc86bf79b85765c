//! Text about the daemon's database: its section of `awc status`, and `awc state compact`.

use awc_protocol::status::{Compacted, Database};
use awc_text::{Bytes, Seconds};

use crate::{layout::paragraph, status::field};

const STALE_SECONDS: f64 = 10.0;

pub(super) fn render(database: &Database) -> Vec<String> {
    if database.path.is_empty() {
        return Vec::new();
    }
    let size = database.bytes.zip(database.wal_bytes);
    let size = size.map(|(bytes, log)| format!("{}, and {} of log", Bytes(bytes), Bytes(log)));
    let guard = database.guard.as_ref().map(|guard| {
        let reserve = format!("{} ({})", Bytes(guard.reserve_bytes), guard.reserve_source);
        let deadline = format!("{} ms ({})", guard.deadline_ms, guard.deadline_source);
        let refusals = guard.refusals;
        format!("reserve {reserve}, deadline {deadline}, writes refused: {refusals}")
    });
    let age = database.reading_age_seconds;
    let stale = (age >= STALE_SECONDS).then(|| format!("no answer for {}", Seconds(age)));
    let mut lines = paragraph("Database ", &database.path);
    for (name, text) in [
        ("state", Some(database.state.clone())),
        ("why", database.error.clone()),
        ("stale", stale),
        ("size", size),
        ("guard", guard),
    ] {
        lines.extend(text.iter().flat_map(|text| field(name, text)));
    }
    lines
}

pub(super) fn compacted(done: &Compacted) -> Vec<String> {
    let (before, after) = (Bytes(done.bytes_before), Bytes(done.bytes_after));
    let mut lines = vec![format!(
        "The database and its log went from {before} to {after}."
    )];
    if !done.log_emptied {
        lines.push("A reader kept the log from being emptied. End it and compact again.".into());
    }
    lines
}
