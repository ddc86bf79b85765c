//! The store's errors, and which of them are worth a retry.

use std::{error::Error, io, iter, time::Duration};

use awc_snapshot::FormatError;
use awc_text::Visible;

use super::{LeaseError, Name, WriteRefusal};

#[derive(Debug, thiserror::Error)]
pub(crate) enum StoreError {
    #[error("{key}: {problem}")]
    Config { key: &'static str, problem: String },
    #[error("the store is unavailable for {object}: {}", Visible(.cause))]
    Transient { object: String, cause: String },
    #[error("the store did not answer within {deadline:?}: {last}")]
    TimedOut { deadline: Duration, last: String },
    #[error("the store failed on {object}: {}", Visible(.cause))]
    Permanent { object: String, cause: String },
    #[error("the store has no space for {object}; free some there, or raise its quota")]
    Full { object: String },
    #[error("{object} is missing from the store")]
    Missing { object: String },
    #[error(transparent)]
    Format(#[from] FormatError),
    #[error("there is no snapshot {0:?}; `awc ls` lists them")]
    NoSuchSnapshot(String),
    #[error("the ids of several snapshots start with {0}; `awc ls --json` shows them in full")]
    AmbiguousId(String),
    #[error("a snapshot named {0} exists; choose another name or remove it")]
    NameTaken(Name),
    #[error("the upload was cleaned up as abandoned before it finished; run it again")]
    Abandoned,
    #[error(
        "snapshots kept being removed while gc read the store, so it deleted nothing; run it again"
    )]
    GcRaced,
    #[error(transparent)]
    Lease(#[from] LeaseError),
    /// The caller's [`super::WriteCheck`] refused a write. Downcast to recover the caller's error.
    #[error(transparent)]
    Refused(WriteRefusal),
}

impl From<StoreError> for awc_snapshot::Error {
    fn from(error: StoreError) -> Self {
        match error {
            StoreError::Format(error) => Self::Format(error),
            other => Self::Store(other.into()),
        }
    }
}

/// Recovers a store's error that has passed through the snapshot code.
impl TryFrom<awc_snapshot::Error> for StoreError {
    type Error = awc_snapshot::Error;

    fn try_from(error: awc_snapshot::Error) -> Result<Self, awc_snapshot::Error> {
        use awc_snapshot::Error::{Format, Store};
        match error {
            Format(error) => Ok(error.into()),
            Store(error) => error.downcast().map(|own| *own).map_err(Store),
            other => Err(other),
        }
    }
}

/// Whether the snapshot code failed because the store was unavailable for the moment.
pub(crate) fn is_transient(error: &awc_snapshot::Error) -> bool {
    matches!(error, awc_snapshot::Error::Store(cause)
        if cause.downcast_ref().is_some_and(StoreError::is_transient))
}

impl StoreError {
    pub(super) fn damaged(object: impl ToString, cause: &'static str) -> Self {
        let object = object.to_string();
        FormatError::Damaged { object, cause }.into()
    }

    /// Whether an object that should be in the store is missing or damaged.
    pub(crate) fn is_data_loss(&self) -> bool {
        matches!(
            self,
            Self::Missing { .. } | Self::Format(FormatError::Damaged { .. })
        )
    }

    pub(crate) fn is_transient(&self) -> bool {
        matches!(self, Self::Transient { .. })
    }

    pub(super) fn classify(object: impl ToString, error: object_store::Error) -> Self {
        use object_store::Error::{AlreadyExists, Generic, NotFound, PermissionDenied};
        let (object, cause) = (object.to_string(), describe(&error));
        match error {
            Generic { store: "S3", .. } if cause.contains("invalid peer certificate") => {
                Self::Config {
                    key: "store.endpoint",
                    problem: format!(
                        "{}; correct the address, or add the issuer to this host's trusted certificates and restart awcd",
                        Visible(&root_cause(&error))
                    ),
                }
            }
            _ if cause.contains("<Code>NoSuchBucket<") => Self::Config {
                key: "store.url",
                problem: "the bucket does not exist; create it first".to_owned(),
            },
            NotFound { .. } => Self::Missing { object },
            _ if is_bucket_full(&cause) => Self::Full { object },
            _ if status(&cause) == Some(501) => Self::Permanent {
                object,
                cause: format!(
                    "the server does not implement this request; AWC needs conditional writes (`If-None-Match`), and any store.encryption that is set; `sudo awc doctor` says what it lacks: {cause}"
                ),
            },
            PermissionDenied { .. } => Self::Permanent {
                object,
                cause: format!(
                    "access is denied; `sudo awc doctor` tests the credentials and their rights: {cause}"
                ),
            },
            _ if is_retryable(&error) => Self::Transient { object, cause },
            // S3's 409: another write to the key was in progress.
            AlreadyExists { .. } => Self::Transient { object, cause },
            _ if is_out_of_space(&error) => Self::Full { object },
            _ => Self::Permanent { object, cause },
        }
    }
}

/// An error's text with its root cause, because the client's own text ends at "error sending
/// request" without saying why.
fn describe(error: &object_store::Error) -> String {
    let (text, root) = (error.to_string(), root_cause(error));
    match text.contains(&root) {
        true => text,
        false => format!("{text}: {root}"),
    }
}

fn root_cause(error: &(dyn Error + 'static)) -> String {
    causes(error).last().unwrap_or(error).to_string()
}

fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    iter::successors(Some(error), |&error| error.source())
}

/// Finds the HTTP status in an error's text, because `object_store` keeps the types of its HTTP
/// errors private. The tests against a mock server fail if an upgrade rewords the text.
pub(super) fn status(text: &str) -> Option<u16> {
    text.split_once("status code: ")?.1.get(..3)?.parse().ok()
}

/// Whether the same request to S3 may succeed later.
pub(super) fn is_retryable(error: &object_store::Error) -> bool {
    let text = error.to_string();
    matches!(error, object_store::Error::Generic { store: "S3", .. })
        && match status(&text) {
            None => !text.contains("redirect without LOCATION"),
            Some(408 | 429) => true,
            Some(400..=499) => text.contains("<Code>RequestTimeout<"),
            Some(status) => !matches!(status, 501 | 507),
        }
}

/// Ceph reports an exceeded quota with 403, and MinIO with 400.
fn is_bucket_full(text: &str) -> bool {
    status(text) == Some(507) || text.contains("QuotaExceeded</Code>")
}

pub(super) const RANGE_IGNORED: &str = "non-partial response";

pub(super) fn range_was_ignored(error: &object_store::Error) -> bool {
    error.to_string().contains(RANGE_IGNORED)
}

pub(super) fn is_out_of_space(error: &(dyn Error + 'static)) -> bool {
    use io::ErrorKind::{QuotaExceeded, StorageFull};
    causes(error)
        .filter_map(|error| error.downcast_ref::<io::Error>())
        .any(|error| matches!(error.kind(), StorageFull | QuotaExceeded))
}
