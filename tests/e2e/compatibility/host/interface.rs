//! Everything that users' scripts and programs can depend on, as lines of text. Each line that a
//! release had must still be there.

use super::{INTERFACE, crate_api, json_output, openapi, recorded};
use crate::manual::pages::{Page, checkout, read, spans};
use crate::workspaces::rig::Rig;
use awc_tests::{Connection, Daemon, Fs, MIB, Sandbox, Volume, eventually_some, run};
use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

pub(super) type Lines = BTreeSet<String>;

/// Whether these have a series depends on timing, so only the manual's table lists them.
const INTERMITTENT_METRICS: [&str; 4] = [
    "awc_volume_next_level_seconds",
    "awc_operation_oldest_age_seconds",
    "awc_tenant_io_latency_seconds",
    "awc_pressure_transitions_total",
];
/// These appear last, a moment after the commands of [`json_output`] have run.
const LATE_METRICS: [&str; 5] = [
    "awc_tenant_written_bytes_total",
    "awc_block_io_latency_seconds",
    "awc_history_records",
    "awc_tenant_upper_bytes",
    "awc_volume_stall_ratio",
];

#[test]
fn nothing_that_was_released_has_gone() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let current = describe(&sandbox, checkout());
    for file in recorded(INTERFACE) {
        let released = read(&file);
        let gone = Vec::from_iter(released.lines().filter(|&line| !current.contains(line)));
        assert!(
            !released.is_empty() && gone.is_empty(),
            "{} has these, which are gone: {gone:#?}",
            file.display()
        );
    }
}

/// Describes the sandbox's programs, which were built from the checkout in `source`.
pub(super) fn describe(sandbox: &Sandbox, source: &Path) -> Lines {
    let mut lines = Lines::new();
    for program in ["awc", "awcd"] {
        add_command(sandbox, &[program], &mut lines);
    }
    add_config_keys(sandbox, &mut lines);
    add_documented_metrics(source, &mut lines);
    crate_api::add(source, &mut lines);

    let volume = Volume::new(sandbox, Fs::Ext4, 256 * MIB);
    let builder = Daemon::builder().state_dir(volume.path().join("state"));
    let rig = Rig::start(
        sandbox,
        builder,
        "freeze = true\nmax_upper_bytes = \"64MiB\"",
    );
    let document = Connection::open(&rig.daemon, 0)
        .get("/v1/openapi.json")
        .body;
    openapi::add(&document, &mut lines);
    json_output::add(&rig, &mut lines);
    volume.sync();
    add_scraped_metrics(&rig.daemon, &mut lines);
    lines
}

/// Adds a command, its options and its subcommands, as `-h` lists them.
fn add_command(sandbox: &Sandbox, words: &[&str], lines: &mut Lines) {
    let help = run(sandbox.program(words[0]).args(&words[1..]).arg("-h"));
    let first_column = |title: &'static str| {
        let rows = help.lines().skip_while(move |&line| line != title).skip(1);
        rows.take_while(|row| !row.is_empty())
            .filter_map(|row| row.trim().split("  ").next())
    };
    let command = words.join(" ");
    for option in first_column("Options:").filter(|option| option.starts_with('-')) {
        let (names, value) = option
            .split_once(" <")
            .map_or((option, ""), |(names, _)| (names, " VALUE"));
        lines.extend(
            names
                .split(", ")
                .map(|name| format!("option {command} {name}{value}")),
        );
    }
    lines.insert(format!("command {command}"));
    for name in first_column("Commands:").filter(|&name| name != "help") {
        add_command(sandbox, &[words, &[name]].concat(), lines);
    }
}

fn add_config_keys(sandbox: &Sandbox, lines: &mut Lines) {
    // The keys of a list are printed only once that list has an entry.
    let entries =
        "tenants = [{ name = 'a' }]\nvolumes = [{ path = '/absent' }]\nhistory.retention = [{}]";
    let file = sandbox.new_dir("config").join("awcd.toml");
    fs::write(&file, entries).unwrap();
    let printed = run(sandbox
        .program("awcd")
        .args(["--check-config", "--config"])
        .arg(file));
    let keys = printed.lines().filter_map(|line| line.split(' ').next());
    lines.extend(keys.map(|key| format!("config {key}")));
}

/// One scrape has only what has been measured. The manual has every metric, as another test checks.
fn add_documented_metrics(source: &Path, lines: &mut Lines) {
    let page = Page::open(source.join("docs/metrics.md"));
    for row in page.rows("metric") {
        for name in spans(row.cells[0]) {
            lines.insert(format!("metric {name}"));
            // The labels, and the values of those that have a fixed set.
            lines.extend(
                spans(row.cells[1])
                    .iter()
                    .map(|label| format!("metric {name} documents {label}")),
            );
        }
    }
}

fn add_scraped_metrics(daemon: &Daemon, lines: &mut Lines) {
    let scrape = eventually_some("the metrics that come last have series", || {
        let scrape = daemon.scrape();
        let has = |name: &&str| {
            scrape
                .samples
                .iter()
                .any(|sample| sample.name.starts_with(name))
        };
        LATE_METRICS.iter().all(has).then_some(scrape)
    });
    let types = scrape
        .text
        .lines()
        .filter_map(|line| line.strip_prefix("# TYPE ")?.split_once(' '));
    let mut scraped =
        Vec::from_iter(types.map(|(name, kind)| format!("metric {name} is a {kind}")));
    for sample in &scrape.samples {
        scraped.extend(
            sample
                .labels
                .keys()
                .map(|label| format!("metric {} has the label {label}", sample.name)),
        );
    }
    scraped.retain(|line| !INTERMITTENT_METRICS.iter().any(|name| line.contains(name)));
    lines.extend(scraped);
}
