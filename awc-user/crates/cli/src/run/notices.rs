//! Tells whoever started a command what containment has to say: the command itself may be frozen.

use std::thread;
use std::time::Duration;

use super::warn;
use crate::client::{CONTAINMENT, Client};
use awc_protocol::containment::Overview;

/// Asking holds nothing in the daemon between times, and goes on across its restarts.
const INTERVAL: Duration = Duration::from_secs(1);

/// Prints each message when it first appears.
pub(super) struct Notices {
    client: Client,
    told: Vec<String>,
    was_frozen: bool,
}

impl Notices {
    /// Prints the warnings at once, so that even the shortest command has them. That the tenant is
    /// frozen already is left for the command's refusal to say.
    pub(super) fn start(client: Client) -> Self {
        let mut notices = Self {
            client,
            told: Vec::new(),
            was_frozen: false,
        };
        if let Some(overview) = notices.ask() {
            notices.tell(overview.warnings);
        }
        notices
    }

    pub(super) fn follow(mut self) {
        loop {
            thread::sleep(INTERVAL);
            let Some(Overview {
                mut warnings,
                tenants,
                ..
            }) = self.ask()
            else {
                continue;
            };
            let own = tenants.into_iter().next();
            let is_frozen = own.as_ref().is_some_and(|own| own.frozen);
            if std::mem::replace(&mut self.was_frozen, is_frozen) && !is_frozen {
                warn("the tenant is thawed, and the command goes on");
            }
            warnings.extend(own.and_then(|own| Some(format!("{} is {}", own.name, own.message?))));
            self.tell(warnings);
        }
    }

    fn ask(&self) -> Option<Overview> {
        self.client.get(CONTAINMENT).ok()?.parse().ok()
    }

    fn tell(&mut self, messages: Vec<String>) {
        let new = messages
            .iter()
            .filter(|message| !self.told.contains(message));
        new.for_each(|message| warn(message));
        self.told = messages;
    }
}
