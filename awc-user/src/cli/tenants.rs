//! `awc tenants` for people: totals, largest writer first, then the files being written.

use std::cmp::Reverse;

use super::layout::Align::{Left, Right};
use super::layout::{paragraph, table};
use super::phrases::{self, UNKNOWN, or_unknown};
use crate::api::model::{Tenant, Tenants};
use crate::text::{Bytes, Seconds};

const FILES_FOR_EACH_TENANT: usize = 3;

pub(super) fn render(document: &Tenants) -> Vec<String> {
    if document.tenants.is_empty() {
        return paragraph(
            "",
            "No I/O has been counted. `awc status` shows whether the probes are attached.",
        );
    }
    let mut tenants: Vec<_> = document.tenants.iter().collect();
    tenants.sort_by_key(|tenant| {
        let usage = &tenant.usage;
        (
            Reverse((usage.written_bytes, usage.dirtied_bytes)),
            &tenant.name,
        )
    });
    let mut sections = vec![totals(&tenants)];
    if tenants.iter().any(|tenant| !tenant.hot_files.is_empty()) {
        sections.push(hot_files(&tenants));
    }
    sections.join(&String::new())
}

fn totals(tenants: &[&Tenant]) -> Vec<String> {
    let row = |tenant: &&Tenant| {
        let usage = &tenant.usage;
        [
            phrases::tenant_name(tenant),
            or_unknown(usage.written_bytes.map(Bytes)),
            or_unknown(usage.dirtied_bytes.map(Bytes)),
            or_unknown(usage.allocated_bytes.map(Bytes)),
            or_unknown(usage.read_bytes.map(Bytes)),
            or_unknown(usage.stall_seconds.map(Seconds)),
        ]
    };
    let rows: Vec<_> = tenants.iter().map(row).collect();
    let has_gaps = rows
        .iter()
        .flat_map(|row| &row[1..])
        .any(|cell| cell == UNKNOWN);
    let columns = [
        ("TENANT", Left),
        ("WRITTEN", Right),
        ("DIRTIED", Right),
        ("ALLOCATED", Right),
        ("READ", Right),
        ("STALLED", Right),
    ];
    let mut lines = table(columns, rows);
    if has_gaps {
        lines.push(format!(
            "{UNKNOWN} is not measured: its probe is not attached. `awc status` says why."
        ));
    }
    lines
}

fn hot_files(tenants: &[&Tenant]) -> Vec<String> {
    let mut files: Vec<_> = tenants
        .iter()
        .flat_map(|tenant| {
            let files = tenant.hot_files.iter().take(FILES_FOR_EACH_TENANT);
            files.map(move |file| (tenant, file))
        })
        .collect();
    files.sort_by_key(|(_, file)| Reverse(file.bytes));
    let rows = files.into_iter().map(|(tenant, file)| {
        [
            tenant.name.clone(),
            Bytes(file.bytes).to_string(),
            file.pid.to_string(),
            format!("{}{}", phrases::file_mark(file), phrases::file_name(file)),
        ]
    });
    let columns = [
        ("TENANT", Left),
        ("LAST MINUTE", Right),
        ("PID", Right),
        ("HOT FILE", Left),
    ];
    table(columns, rows)
}
