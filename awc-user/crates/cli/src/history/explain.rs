//! `awc explain` for people: each incident as a chart, a timeline and its writers.

use std::path::Path;

use super::{chart, csv, instant, moment, usage};
use crate::layout::Align::{Left, Right};
use crate::layout::{paragraph, table};
use awc_protocol::incidents::Explanation;
use awc_protocol::incidents::{Action, File, Incident, Step};
use awc_text::{Bytes, Seconds};

/// Of the whole period.
const TENANTS: usize = 5;

pub(super) fn render(document: &Explanation) -> Vec<String> {
    let since = moment(&document.since);
    let mut summary = match document.incidents.len() {
        0 => format!("No volume has left NORMAL since {since}. Times are UTC."),
        count => format!("Incidents since {since}: {count}. Times are UTC."),
    };
    if document.left_out > 0 {
        summary += &format!(
            " Older incidents and actions left out: {}; `awc events --kind incident,containment` has them.",
            document.left_out
        );
    }
    let mut sections = vec![paragraph("", &summary)];
    for incident in &document.incidents {
        sections.extend(describe(incident, &document.usage.until));
    }
    if !document.actions.is_empty() {
        let actions = (document.actions.iter()).flat_map(|done| entry(&done.at, &action(done)));
        sections.push(
            ["Outside any incident:".into()]
                .into_iter()
                .chain(actions)
                .collect(),
        );
    }
    let tenants = &document.usage.tenants;
    if !tenants.is_empty() {
        sections.push(vec![
            "Who wrote most in the whole period, to all volumes:".into(),
        ]);
        sections.push(indented(usage::totals(
            &tenants[..tenants.len().min(TENANTS)],
        )));
    }
    sections.join(&String::new())
}

fn describe(incident: &Incident, now: &str) -> Vec<Vec<String>> {
    let until = incident.ended.as_deref().unwrap_or(now);
    let lasted = Seconds(instant(until).saturating_sub(instant(&incident.began)) as f64 / 1e3);
    let lasted = match incident.ended {
        Some(_) => format!("lasted {lasted}"),
        None => format!("has lasted {lasted} and is not over"),
    };
    let free = incident.free.iter();
    let points: Vec<_> = free
        .map(|point| (instant(&point.at), point.free_bytes))
        .collect();
    let least = Bytes(points.iter().map(|point| point.1).min().unwrap_or(0));
    let mut headline = format!(
        "{} reached {}, with {least} of {} free. It began at {} and {lasted}.",
        incident.volume,
        incident.worst,
        Bytes(incident.total_bytes),
        moment(&incident.began),
    );
    headline.extend(
        incident
            .writers
            .first()
            .map(|writer| format!(" {} wrote most: {}.", writer.tenant, Bytes(writer.bytes))),
    );
    let from = incident.free.first().map_or(until, |point| &point.at);
    let mut sections = vec![
        paragraph("", &headline),
        chart::draw(&points, instant(until), [&moment(from), &moment(until)]),
        timeline(incident),
    ];
    sections.push(match incident.writers.is_empty() {
        true => paragraph("  ", "No writer that you may see was measured."),
        false => indented(writers(incident)),
    });
    sections
}

fn timeline(incident: &Incident) -> Vec<String> {
    let levels = incident.levels.iter().map(|step| (&step.at, level(step)));
    let actions = incident.actions.iter().map(|done| (&done.at, action(done)));
    let mut entries: Vec<_> = levels.chain(actions).collect();
    entries.sort_by_key(|entry| entry.0);
    let mut lines: Vec<_> = (entries.iter().flat_map(|(at, text)| entry(at, text))).collect();
    if incident.evicted_bytes > 0 {
        let evicted = Bytes(incident.evicted_bytes);
        lines.push(format!("  awcd evicted {evicted} from its cache."));
    }
    lines
}

fn entry(at: &str, text: &str) -> Vec<String> {
    paragraph(&format!("  {}  ", moment(at)), text)
}

fn level(step: &Step) -> String {
    let recovered = || format!("{} free", Bytes(step.free_bytes));
    let when = if step.at_start {
        ", found so at start"
    } else {
        ""
    };
    format!(
        "{}{when}: {}",
        step.level,
        step.cause.clone().unwrap_or_else(recovered)
    )
}

fn action(done: &Action) -> String {
    let mark = if done.dry_run { "(dry run) " } else { "" };
    format!("{mark}{} {}: {}", done.action, done.tenant, done.message)
}

fn file_name(file: &File) -> String {
    (file.path.clone()).unwrap_or_else(|| format!("inode {}", file.inode))
}

fn writers(incident: &Incident) -> Vec<String> {
    let mut rows = Vec::new();
    for writer in &incident.writers {
        let mut own = [writer.tenant.clone(), Bytes(writer.bytes).to_string()];
        let files = writer.files.iter().map(|file| {
            let mark = if file.deleted { "(deleted) " } else { "" };
            [
                Bytes(file.bytes).to_string(),
                format!("{mark}{}", file_name(file)),
            ]
        });
        for [peak, name] in files.chain(writer.files.is_empty().then(Default::default)) {
            let [tenant, bytes] = std::mem::take(&mut own);
            rows.push([tenant, bytes, peak, name]);
        }
    }
    let columns = [
        ("TENANT", Left),
        ("WROTE", Right),
        ("PEAK MINUTE", Right),
        ("FILE", Left),
    ];
    table(columns, rows)
}

fn indented(lines: Vec<String>) -> Vec<String> {
    lines.iter().map(|line| format!("  {line}")).collect()
}

/// A row for each file, and one for a writer that has none.
pub(super) fn csv(document: &Explanation) -> Vec<String> {
    let mut lines = vec!["began,volume,worst,tenant,bytes,directory,file,file_bytes".to_owned()];
    for incident in &document.incidents {
        for writer in &incident.writers {
            let files = writer.files.iter().map(|file| {
                let name = file_name(file);
                let path = Path::new(&name);
                let parts = [path.parent(), path.file_name().map(Path::new)];
                let [directory, name] = parts.map(|part| csv::optional(part.map(Path::display)));
                [directory, name, file.bytes.to_string()]
            });
            let (worst, bytes) = (incident.worst.to_string(), writer.bytes.to_string());
            let shared = [
                &incident.began,
                &incident.volume,
                &worst,
                &writer.tenant,
                &bytes,
            ];
            let files = files.chain(writer.files.is_empty().then(Default::default));
            lines.extend(files.map(|file| csv::row(shared.into_iter().chain(&file))));
        }
    }
    lines
}
