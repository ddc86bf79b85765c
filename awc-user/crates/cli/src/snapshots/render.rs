//! Snapshots and the cache, for people.

use crate::layout::Align::{Left, Right};
use crate::layout::{paragraph, table};
use awc_protocol::{
    cache::{Cache, TenantCache, Unpinned},
    snapshots::{Covered, Published, Snapshots},
};
use awc_text::{Bytes, Visible};

pub(super) fn published(new: &Published) -> Vec<String> {
    let summary = format!(
        "Published {} for {}: {} objects, {}, stored as {}.",
        new.name,
        new.tenant,
        new.objects,
        Bytes(new.bytes),
        Bytes(new.stored_bytes)
    );
    let mut lines = paragraph("", &summary);
    lines.extend(paragraph("Its id is ", &new.snapshot));
    for dropped in &new.dropped {
        let what = match dropped.kind.as_str() {
            "device" => "device nodes",
            "socket" => "sockets",
            "trusted_xattr" => "trusted.* xattrs",
            "text_acl" => "ACLs in text form",
            other => other,
        };
        let more = if dropped.count > dropped.paths.len() as u64 {
            ", ..."
        } else {
            ""
        };
        let text = format!(
            "{what} ({}): {}{more}",
            dropped.count,
            dropped.paths.join(", ")
        );
        lines.extend(paragraph("Dropped ", &text));
    }
    lines
}

pub(super) fn covered(verb: &str, done: &Covered) -> Vec<String> {
    let Covered {
        snapshot,
        blocks,
        bytes,
    } = done;
    vec![format!(
        "{verb} {blocks} blocks ({}) of {}.",
        Bytes(*bytes),
        Visible(snapshot)
    )]
}

pub(super) fn unpinned(done: &Unpinned) -> Vec<String> {
    vec![format!("Unpinned {}.", Visible(&done.pin))]
}

pub(crate) fn snapshots(Snapshots { snapshots }: &Snapshots) -> Vec<String> {
    if snapshots.is_empty() {
        return vec!["No snapshots. `awc import DIR --name NAME` makes one.".into()];
    }
    let columns = [
        ("SNAPSHOT", Left),
        ("OBJECTS", Right),
        ("SIZE", Right),
        ("CREATED", Left),
    ];
    let rows = snapshots.iter().map(|one| {
        [
            one.name.clone().or(one.snapshot.clone()),
            one.objects.map(|objects| objects.to_string()),
            one.bytes.map(|bytes| Bytes(bytes).to_string()),
            one.created.clone().or(one.error.clone()),
        ]
        .map(|cell| cell.unwrap_or("-".into()))
    });
    table(columns, rows)
}

pub(super) fn cache(cache: &Cache) -> Vec<String> {
    let used = cache.tenants.iter().map(|own| own.allocated_bytes).sum();
    let counting = if cache.reconciled {
        ""
    } else {
        " It is still counting its files."
    };
    let mut lines = vec![format!(
        "{} cached, of {} for the host.{counting}",
        Bytes(used),
        Bytes(cache.max_bytes)
    )];
    lines.extend(
        cache
            .warnings
            .iter()
            .flat_map(|warning| paragraph("Warning: ", warning)),
    );
    if cache.tenants.is_empty() {
        return lines;
    }
    let columns = [
        ("TENANT", Left),
        ("ONE HIT", Right),
        ("HOT", Right),
        ("METADATA", Right),
        ("PINNED", Right),
        ("HITS", Right),
        ("MISSES", Right),
        ("EVICTED", Right),
    ];
    lines.push(String::new());
    lines.extend(table(columns, cache.tenants.iter().map(row)));
    let pins = cache.tenants.iter().flat_map(|own| {
        (own.pins.iter()).map(|pin| {
            [
                own.name.clone(),
                pin.name.clone(),
                Bytes(pin.bytes).to_string(),
            ]
        })
    });
    let pins: Vec<_> = pins.collect();
    if !pins.is_empty() {
        lines.push(String::new());
        lines.extend(table(
            [("TENANT", Left), ("PIN", Left), ("SIZE", Right)],
            pins,
        ));
    }
    lines
}

fn row(own: &TenantCache) -> [String; 8] {
    let segment = |name| Bytes(own.segments.get(name).copied().unwrap_or(0)).to_string();
    [
        own.name.clone(),
        segment("one_hit"),
        segment("hot"),
        segment("metadata"),
        segment("pinned"),
        own.hits.to_string(),
        own.misses.to_string(),
        Bytes(own.evicted_bytes).to_string(),
    ]
}
