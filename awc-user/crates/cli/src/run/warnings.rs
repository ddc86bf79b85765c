//! Prints the daemon's warnings and freezes for the user of `awc run`, whose command may be frozen.

use std::{thread, time::Duration};

use awc_protocol::{
    client::{CONTAINMENT, Client},
    containment::Overview,
};

use crate::output::warn;

/// Polling holds no connection in the daemon, and carries on across the daemon's restarts.
const INTERVAL: Duration = Duration::from_secs(1);

/// Prints each message when it first appears.
pub(super) struct WarningPrinter {
    client: Client,
    printed: Vec<String>,
    was_frozen: bool,
}

impl WarningPrinter {
    /// Prints the current warnings at once, so that even the shortest command shows them. If the
    /// tenant is frozen already, the daemon's refusal of the command says so.
    pub(super) fn start(client: Client) -> Self {
        let mut printer = Self {
            client,
            printed: Vec::new(),
            was_frozen: false,
        };
        if let Some(overview) = printer.ask() {
            printer.print_new(overview.warnings);
        }
        printer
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
            self.print_new(warnings);
        }
    }

    fn ask(&self) -> Option<Overview> {
        self.client.get(CONTAINMENT).ok()?.parse().ok()
    }

    fn print_new(&mut self, messages: Vec<String>) {
        let new = messages
            .iter()
            .filter(|message| !self.printed.contains(message));
        new.for_each(|message| warn(message));
        self.printed = messages;
    }
}
