//! Every way that a command fails, and the one place where that becomes a message
//! and an exit status.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use serde::Deserialize;
use serde_json::json;

use super::client::Document;
use super::output;
use awc_text::Visible;

#[derive(Debug, thiserror::Error)]
pub(super) enum Error {
    #[error("{0}")]
    Usage(String),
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
    #[error("cannot {0} {1}: {2}")]
    File(&'static str, PathBuf, io::Error),
    /// What was to be imported cannot be read.
    #[error(transparent)]
    Source(awc_snapshot::Error),
}

/// The fields of the daemon's error that the client acts on.
#[derive(Debug, Deserialize)]
pub(super) struct Refusal {
    code: String,
    class: String,
    message: String,
}

impl Error {
    /// The error that an answer other than a success stands for.
    pub(super) fn from_answer(status: hyper::StatusCode, document: Document) -> Self {
        #[derive(Deserialize)]
        struct Envelope {
            error: Refusal,
        }
        match document.parse() {
            Ok(Envelope { error: refusal }) => Self::Refused { refusal, document },
            Err(_) => Self::Answer(format!("HTTP {status}")),
        }
    }

    pub(super) fn code(&self) -> &str {
        match self {
            Self::Usage(_) => "USAGE",
            Self::NoDaemon(_) | Self::Connection(..) => "UNAVAILABLE",
            Self::Denied(_) => "PERMISSION_DENIED",
            Self::TimedOut(..) => "DEADLINE_EXCEEDED",
            Self::Answer(_) | Self::Local(..) => "INTERNAL",
            Self::Source(_) if self.class() == "structural" => "INVALID_ARGUMENT",
            Self::File(..) | Self::Source(_) => "IO",
            Self::Refused { refusal, .. } => &refusal.code,
        }
    }

    fn class(&self) -> &str {
        match self {
            Self::Usage(_) => "usage",
            Self::Refused { refusal, .. } => &refusal.class,
            // The system's errors may pass. Any other is in the source's own bytes.
            Self::Source(awc_snapshot::Error::Input { cause, .. })
                if cause.raw_os_error().is_some() =>
            {
                "other"
            }
            Self::Source(_) => "structural",
            _ => "other",
        }
    }

    pub(super) fn exit_status(&self) -> u8 {
        match (self, self.class()) {
            (Self::Usage(_), _) => 2,
            (_, "structural") => 65,
            (_, "capacity") => 75,
            _ => 1,
        }
    }

    /// Prints the error on stderr.
    pub(super) fn report(&self, as_json: bool) -> ExitCode {
        let message = self.to_string();
        let mut stderr = io::stderr();
        // If stderr is gone too, the exit status is all that is left.
        let _ = match self {
            _ if !as_json => writeln!(stderr, "awc: {}", Visible(&message)),
            Self::Refused { document, .. } => output::write_json(stderr, document.text()),
            _ => {
                let error = json!({"code": self.code(), "class": self.class(), "message": message});
                output::write_json(stderr, &json!({ "error": error }).to_string())
            }
        };
        ExitCode::from(self.exit_status())
    }
}

impl From<clap::Error> for Error {
    fn from(error: clap::Error) -> Self {
        let text = error.to_string();
        Self::Usage(text.trim_start_matches("error: ").trim_end().to_owned())
    }
}
