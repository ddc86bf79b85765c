//! The checks of the store. The daemon runs them, because only it has the store's credentials.

use awc_protocol::{
    client::{Client, Error},
    store::StoreChecks,
};

use super::checks::Check;

/// Returns the checks, and a sentence that sums them up.
pub(super) fn test(client: &Client, has_daemon: bool) -> (Vec<Check>, &'static str) {
    if !has_daemon {
        let detail = "only a running awcd can test the store, and none answers";
        return not_tested(detail, "Start awcd, then run `sudo awc doctor`.");
    }
    let found: StoreChecks = match client.check_store().and_then(|answer| answer.parse()) {
        Ok(found) => found,
        Err(error) => return without_answer(&error),
    };
    let checks = found.checks.into_iter().map(|check| Check {
        name: format!("store:{}", check.name),
        ok: check.ok,
        required: check.required,
        detail: check.detail,
        fix: check.fix,
    });
    let checks = Vec::from_iter(checks);
    let summary = match checks.iter().any(Check::is_fatal) {
        true => "Fix each FAIL of the store so that snapshots and workspaces work.",
        false => "The store has what snapshots and workspaces need.",
    };
    (checks, summary)
}

fn without_answer(error: &Error) -> (Vec<Check>, &'static str) {
    match error.code() {
        "PERMISSION_DENIED" => not_tested(
            "only the operator may test the store",
            "Run `sudo awc doctor`.",
        ),
        "NOT_FOUND" => not_tested(
            "the running awcd is too old to test the store",
            "Restart awcd, so that it is the same version as awc.",
        ),
        _ => not_tested("awcd did not run the test", &error.to_string()),
    }
}

fn not_tested(reason: &str, fix: &str) -> (Vec<Check>, &'static str) {
    let check = Check::fail("store", format!("not tested: {reason}"), fix);
    (vec![check.required(false)], "The store was not tested.")
}
