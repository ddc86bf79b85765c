//! The table of metrics, against the daemon's sources: one scrape has only what has been measured.

use crate::manual::pages::{Page, assert_agree, files, read, spans};

#[test]
fn the_manual_has_every_metric_and_no_other() {
    let mut real = Vec::new();
    for file in files("awc-user/src", "rs") {
        // The probes' programs have such names too.
        if !file.parent().unwrap().ends_with("probes") {
            let source = read(file);
            let literals = source.split("\"awc_").skip(1);
            let names = literals.filter_map(|rest| Some(rest.split_once('"')?.0));
            let names = names.filter(|name| name.chars().all(|c| c.is_lowercase() || c == '_'));
            real.extend(names.map(|name| format!("awc_{name}")));
        }
    }
    let page = Page::open("docs/metrics.md");
    let rows = page.rows("metric");
    let listed = rows.iter().flat_map(|row| spans(row.cells[0]));
    assert_agree(
        "docs/metrics.md",
        &listed.map(Into::into).collect(),
        &real.into_iter().collect(),
    );
}
