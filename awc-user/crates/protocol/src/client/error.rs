//! Every way that a request fails, each with a code and a class like the daemon's own errors.

use std::{io, path::PathBuf, time::Duration};

use serde::Deserialize;

use super::Document;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("an argument does not fit in a request: {0}")]
    Argument(String),
    #[error(
        "awcd is not listening on {0}. Start it with `sudo systemctl start awcd`, or with \
         `sudo awcd` if it has no unit. --socket or AWC_SOCKET names another socket."
    )]
    NoDaemon(PathBuf),
    #[error(
        "permission denied on {0}. Use sudo, or join the socket's group \
         (`sudo usermod -aG awc $USER`) and log in again."
    )]
    Denied(PathBuf),
    #[error(
        "awcd did not answer on {0} within {1:?}. It may be stopped or overloaded: check its \
         log, and restart it if this lasts."
    )]
    TimedOut(PathBuf, Duration),
    #[error("cannot talk to awcd on {0}: {1}. Check that this is its socket, and look in its log.")]
    Connection(PathBuf, String),
    #[error(
        "cannot understand the daemon's answer: {0}. Check that awc and awcd are the same version."
    )]
    Answer(String),
    #[error("{}", refusal.message)]
    Refused {
        refusal: Refusal,
        document: Document,
    },
    #[error("cannot {0}: {1}")]
    Local(&'static str, io::Error),
}

/// The fields of the daemon's error that a client acts on.
#[derive(Debug, Deserialize)]
pub struct Refusal {
    code: String,
    class: String,
    message: String,
}

impl Error {
    /// The error that a [`Failure`](crate::error::Failure) document stands for.
    pub fn from_failure(document: Document) -> Self {
        Self::try_from_failure(document).unwrap_or_else(|unreadable| unreadable)
    }

    pub(super) fn try_from_failure(document: Document) -> Result<Self, Self> {
        #[derive(Deserialize)]
        struct Envelope {
            error: Refusal,
        }
        let Envelope { error: refusal } = document.parse()?;
        Ok(Self::Refused { refusal, document })
    }

    pub fn code(&self) -> &str {
        match self {
            Self::Argument(_) => "USAGE",
            Self::NoDaemon(_) | Self::Connection(..) => "UNAVAILABLE",
            Self::Denied(_) => "PERMISSION_DENIED",
            Self::TimedOut(..) => "DEADLINE_EXCEEDED",
            Self::Answer(_) | Self::Local(..) => "INTERNAL",
            Self::Refused { refusal, .. } => &refusal.code,
        }
    }

    pub fn class(&self) -> &str {
        match self {
            Self::Argument(_) => "usage",
            Self::Refused { refusal, .. } => &refusal.class,
            _ => "other",
        }
    }
}
