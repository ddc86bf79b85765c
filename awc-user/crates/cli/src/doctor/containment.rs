//! The checks of containment. The daemon runs them, because it has the config that is in force.

use awc_protocol::{
    client::{CONTAINMENT, Client},
    containment::Gaps,
};

use super::checks::Check;

const NAME: &str = "containment";

/// A gap is only a warning, because a daemon that merely reports is a valid set-up.
pub(super) fn test(client: &Client) -> Vec<Check> {
    let answer = client.get(&format!("{CONTAINMENT}/gaps"));
    let warning = |problem: &str, fix: &str| Check::fail(NAME, problem, fix).required(false);
    match answer.and_then(|answer| answer.parse()) {
        Ok(Gaps { gaps }) if gaps.is_empty() => {
            let detail =
                "every entry of the config matches, and a tenant can be stopped on every volume";
            vec![Check::pass(NAME, detail).required(false)]
        }
        Ok(Gaps { gaps }) => Vec::from_iter(gaps.iter().map(|gap| warning(&gap.problem, &gap.fix))),
        Err(error) if error.code() == "PERMISSION_DENIED" => {
            vec![warning(
                "not tested: only the operator may",
                "Run `sudo awc doctor`.",
            )]
        }
        Err(error) => vec![warning("not tested", &error.to_string())],
    }
}
