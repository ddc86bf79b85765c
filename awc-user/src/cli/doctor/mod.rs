//! `awc doctor`: what this host supports, with the fix for each gap. It needs no daemon,
//! and fails only if attribution cannot work.

mod checks;
mod host;
#[cfg(test)]
mod tests;

use std::process::ExitCode;

use serde_json::json;

use super::client::{self, Client};
use super::error::Error;
use super::layout::paragraph;
use super::output;
use checks::Check;

pub(super) fn run(client: &Client, as_json: bool) -> Result<ExitCode, Error> {
    let daemon = client.get(client::STATUS).and_then(|status| status.parse());
    let checks = checks::all(&host::Host::read(), &daemon);
    let ok = !checks.iter().any(Check::is_fatal);
    if as_json {
        output::json(&json!({"ok": ok, "checks": checks}).to_string())?;
    } else {
        output::lines(&render(&checks))?;
    }
    Ok(if ok {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

fn render(checks: &[Check]) -> Vec<String> {
    let mut lines = Vec::new();
    let mut last_gap = None;
    for check in checks {
        let verdict = match (check.ok, check.required) {
            (true, _) => "ok",
            (false, false) => "warn",
            (false, true) => "FAIL",
        };
        let label = format!("{verdict:<5} {:<17} ", check.name);
        let gap = check.fix.as_ref().map(|fix| (&check.detail, fix));
        if gap.is_some() && gap == last_gap {
            lines.extend(paragraph(&label, "as above"));
            continue;
        }
        last_gap = gap;
        lines.extend(paragraph(&label, &check.detail));
        if let Some(fix) = check.fix.as_ref().filter(|&fix| *fix != check.detail) {
            lines.extend(paragraph(&format!("{:>23} ", "fix:"), fix));
        }
    }
    lines.push(String::new());
    lines.push(String::from(if checks.iter().any(Check::is_fatal) {
        "Fix each FAIL so that awcd can tell who writes. It tracks levels regardless."
    } else {
        "This host has what awcd needs to tell who writes."
    }));
    lines
}
