//! Reads `[history]`, `[spill]` and `[audit]`.

use std::{path::Path, time::Duration};

use super::{Invalid, KIB, MIB, Section};
use crate::history::{
    Kind,
    settings::{Audit, RetentionRule, Settings, Spill},
};

const MAX_COUNT: u64 = 100_000_000;
const DAY: Duration = Duration::from_hours(24);
const QUARTER_HOUR: Duration = Duration::from_mins(15);

fn lifetime(section: &Section<'_>, key: &str, default: Duration) -> Result<Duration, Invalid> {
    section.within(key, default, Duration::from_secs(1)..=DAY * 3650)
}

pub(super) fn read(root: &Section<'_>, state_dir: &Path) -> Result<Settings, Invalid> {
    let history = root.section("history")?;
    let backend = history.or("backend", String::from("sqlite"))?;
    let in_memory = match &*backend.trim().to_lowercase() {
        "sqlite" => false,
        "memory" => true,
        _ => {
            let problem = format!("{backend:?} is not a backend; use \"sqlite\" or \"memory\"");
            return Err(history.invalid("backend", problem));
        }
    };
    let directory = state_dir.join("history");
    let count = |key, default| history.within(key, default, 1..=MAX_COUNT);
    let max_queued_bytes = history.size("max_queued_bytes", MIB, 64 * KIB..=256 * MIB)?;
    // A tenant may use half of a lane of the queue, and a result is queued twice: as an event, and
    // for the operation index.
    let largest = max_queued_bytes / 4;
    let set_aside_bytes = history.size("set_aside_bytes", MIB, 64 * KIB..=256 * MIB)?;
    Ok(Settings {
        in_memory,
        max_messages: count("max_messages", if in_memory { 1000 } else { 100 })?,
        idle_expiry: lifetime(&history, "idle_expiry", QUARTER_HOUR)?,
        max_incident_messages: count("max_incident_messages", 10_000)?,
        incident_retention: lifetime(&history, "incident_retention", DAY * 7)?,
        max_indexed_operations: count("max_indexed_operations", 10_000)?,
        operation_retention: lifetime(&history, "operation_retention", QUARTER_HOUR)?,
        max_usage_rows: count("max_usage_rows", 250_000)?,
        usage_retention: lifetime(&history, "usage_retention", DAY * 7)?,
        max_bytes: history.size("max_bytes", 64 * MIB, 16 * KIB..=1 << 40)?,
        max_payload_bytes: history.size("max_payload_bytes", 16 * KIB, 0..=largest)?,
        max_queued_bytes,
        set_aside_bytes: set_aside_bytes.next_multiple_of(8 * KIB),
        rules: rules(&history)?,
        spill: spill(&root.section("spill")?, &directory, largest)?,
        audit: audit(&root.section("audit")?)?,
        directory,
    })
}

fn rules(history: &Section<'_>) -> Result<Vec<RetentionRule>, Invalid> {
    let mut rules: Vec<RetentionRule> = Vec::new();
    for entry in history.list("retention")? {
        let kind = entry.optional::<String>("kind")?;
        let kind = kind.as_deref().map(Kind::parse_event).transpose();
        let rule = RetentionRule {
            tenant: entry.optional("tenant")?,
            kind: kind.map_err(|problem| entry.invalid("kind", problem))?,
            max_messages: match entry.has("max_messages") {
                true => Some(entry.within("max_messages", 1, 1..=MAX_COUNT)?),
                false => entry.optional("max_messages")?,
            },
            expiry: match entry.has("expiry") {
                true => Some(lifetime(&entry, "expiry", DAY)?),
                false => entry.optional("expiry")?,
            },
        };
        let is_same = |old: &RetentionRule| old.tenant == rule.tenant && old.kind == rule.kind;
        if let Some(other) = rules.iter().position(is_same) {
            let problem = format!("retention[{other}] is for the same streams; keep one entry");
            return Err(entry.invalid("kind", problem));
        }
        rules.push(rule);
    }
    Ok(rules)
}

fn spill(spill: &Section<'_>, directory: &Path, largest: u64) -> Result<Spill, Invalid> {
    let threshold_bytes = spill.optional_size("threshold_bytes")?;
    if threshold_bytes.is_some_and(|bytes| bytes >= largest) {
        let fix = "lower this key, or raise history.max_queued_bytes";
        let problem = format!("no payload can be larger than {largest} bytes; {fix}");
        return Err(spill.invalid("threshold_bytes", problem));
    }
    Ok(Spill {
        threshold_bytes,
        directory: spill.or("directory", directory.join("spill"))?,
        expiry: lifetime(spill, "expiry", DAY)?,
        max_bytes: spill.size("max_bytes", 256 * MIB, 4 * KIB..=1 << 40)?,
        accept_unmanaged_retention: spill.or("accept_unmanaged_retention", false)?,
    })
}

fn audit(audit: &Section<'_>) -> Result<Audit, Invalid> {
    Ok(Audit {
        max_records: audit.within("max_records_per_tenant", 100_000, 1..=MAX_COUNT)?,
        max_refusals: audit.within("max_refusals_per_tenant", 10_000, 1..=MAX_COUNT)?,
        retention: lifetime(audit, "retention", DAY * 90)?,
        max_bytes: audit.size("max_bytes", 64 * MIB, 16 * KIB..=1 << 40)?,
    })
}
