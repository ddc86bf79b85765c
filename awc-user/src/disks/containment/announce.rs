//! Every action and warning of containment goes through here, to the history, the log and the
//! metrics.

use crate::{
    history::{Containment, HOST, Recorder},
    tenant::TenantId,
};
use awc_text::Visible;

const METRIC: &str = "awc_containment_actions_total";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Action {
    Freeze,
    Thaw,
    /// For as long as one scan takes.
    Pause,
    Warn,
    Cap,
    RefuseAllocation,
}

impl Action {
    const ALL: [Self; 6] = [
        Self::Freeze,
        Self::Thaw,
        Self::Pause,
        Self::Warn,
        Self::Cap,
        Self::RefuseAllocation,
    ];

    fn label(self, dry_run: bool) -> &'static str {
        match self {
            Self::Freeze if dry_run => "would_freeze",
            Self::Thaw if dry_run => "would_thaw",
            Self::Freeze => "freeze",
            Self::Thaw => "thaw",
            Self::Pause => "pause",
            Self::Warn => "warn",
            Self::Cap => "cap",
            Self::RefuseAllocation => "refuse_allocation",
        }
    }
}

pub(super) struct Notice {
    pub action: Action,
    pub volume: Option<String>,
    /// The tenant reads it, so it names no other.
    pub message: String,
    pub dry_run: bool,
}

pub(super) struct Announcer(pub Recorder);

impl Announcer {
    /// `None` is the platform. It never blocks.
    pub(super) fn announce(&self, tenant: Option<&TenantId>, notice: &Notice) {
        let action = notice.action.label(notice.dry_run);
        let (name, message) = (
            tenant.map(tracing::field::display),
            Visible(&notice.message),
        );
        match notice.action {
            Action::Pause => {
                tracing::debug!(tenant = name, action, volume = notice.volume, "{message}")
            }
            // The platform's warning speaks for them all.
            Action::Warn if tenant.is_some() => {}
            Action::Thaw => tracing::info!(tenant = name, action, "{message}"),
            _ => tracing::warn!(tenant = name, action, "{message}"),
        }
        metrics::counter!(METRIC, "action" => action).increment(1);
        self.0.containment(Containment {
            tenant: tenant.map_or(HOST, TenantId::as_str),
            action,
            volume: notice.volume.as_deref(),
            message: &notice.message,
            dry_run: notice.dry_run,
        });
    }
}

/// Starts every series at zero, so that a first action shows as an increase.
pub(crate) fn describe_metrics() {
    metrics::describe_counter!(
        METRIC,
        "What containment has done, or would have in a dry run."
    );
    for action in Action::ALL {
        for dry_run in [false, true] {
            metrics::counter!(METRIC, "action" => action.label(dry_run)).absolute(0);
        }
    }
}
