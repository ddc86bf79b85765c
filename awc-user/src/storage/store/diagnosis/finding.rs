//! The result of one check of the store, and the fix for each way that a request can fail.

use crate::storage::store::{StoreError, error::status};

#[derive(Debug)]
pub(crate) struct Finding {
    pub name: &'static str,
    pub detail: String,
    pub verdict: Verdict,
}

#[derive(Debug)]
pub(crate) enum Verdict {
    Works,
    /// The daemon works with this store, but not as well as it could.
    Warning {
        fix: String,
    },
    Broken {
        fix: String,
    },
}

/// The S3 error codes that mean that the server does not accept the signature, each with its fix.
const REJECTED_SIGNATURES: [(&str, &str); 6] = [
    ("InvalidAccessKeyId", CORRECT_KEYS),
    ("SignatureDoesNotMatch", CORRECT_KEYS),
    ("InvalidToken", CORRECT_KEYS),
    ("ExpiredToken", CORRECT_KEYS),
    ("AuthorizationHeaderMalformed", CORRECT_REGION),
    ("RequestTimeTooSkewed", "Set this host's clock."),
];
const CORRECT_KEYS: &str = "Correct AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_SESSION_TOKEN \
    in the daemon's environment (/etc/awc/awcd.env), and restart awcd.";
const CORRECT_REGION: &str = "Set store.region to the bucket's region, and restart awcd.";

impl Finding {
    pub(super) fn works(name: &'static str, detail: impl ToString) -> Self {
        Self {
            name,
            detail: detail.to_string(),
            verdict: Verdict::Works,
        }
    }

    pub(super) fn warning(name: &'static str, detail: impl ToString, fix: impl ToString) -> Self {
        let fix = fix.to_string();
        Self {
            verdict: Verdict::Warning { fix },
            ..Self::works(name, detail)
        }
    }

    pub(super) fn broken(name: &'static str, detail: impl ToString, fix: impl ToString) -> Self {
        let fix = fix.to_string();
        Self {
            verdict: Verdict::Broken { fix },
            ..Self::works(name, detail)
        }
    }

    /// The finding for a failed request. `if_refused` is the fix if the store answered and refused.
    pub(super) fn failed(name: &'static str, error: &StoreError, if_refused: &str) -> Self {
        let fix = match error {
            StoreError::Transient { .. } | StoreError::TimedOut { .. } => {
                "Check that the store is up, and that store.url and store.endpoint name it."
            }
            StoreError::Config { .. } => "Correct the setting or the store, as that message says.",
            StoreError::Full { .. } => "Free space in the store, or raise its quota.",
            _ if is_redirect(error) => CORRECT_REGION,
            _ => fix_for_signature(error).unwrap_or(if_refused),
        };
        Self::broken(name, error, fix)
    }
}

/// Whether the error shows that the request did not reach a server that has the bucket.
pub(super) fn is_unreachable(error: &StoreError) -> bool {
    !matches!(error, StoreError::Permanent { .. }) || is_redirect(error)
}

fn is_redirect(error: &StoreError) -> bool {
    error.to_string().contains("redirect without LOCATION")
}

/// `None` unless the server rejected the request's signature.
pub(super) fn fix_for_signature(error: &StoreError) -> Option<&'static str> {
    let text = error.to_string();
    let mut known = REJECTED_SIGNATURES.into_iter();
    let rejected = known.find(|(code, _)| text.contains(&format!("<Code>{code}<")));
    (rejected.map(|(_, fix)| fix)).or((status(&text) == Some(401)).then_some(CORRECT_KEYS))
}
