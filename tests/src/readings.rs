//! Picks one volume's or one tenant's part out of a daemon's documents and metrics.

use crate::{Daemon, Scrape, Volume, eventually_some};
use serde_json::Value;
use std::ops::Sub;

/// A tenant's byte counters on one volume.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    /// Bytes dirtied in the page cache.
    pub dirtied: f64,
    /// Bytes sent to the device.
    pub written: f64,
    /// Bytes written with direct I/O.
    pub direct: f64,
    /// Bytes allocated at once, as by `fallocate`.
    pub allocated: f64,
    /// Bytes read from the device.
    pub read: f64,
}

impl Sub for Usage {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        Self {
            dirtied: self.dirtied - earlier.dirtied,
            written: self.written - earlier.written,
            direct: self.direct - earlier.direct,
            allocated: self.allocated - earlier.allocated,
            read: self.read - earlier.read,
        }
    }
}

impl Scrape {
    /// What `tenant` has done on `volume`.
    pub fn usage(&self, tenant: &str, volume: &Volume) -> Usage {
        let labels = [("tenant", tenant), ("volume", volume.name())];
        let bytes = |kind| self.sum(&format!("awc_tenant_{kind}_bytes_total"), &labels);
        Usage {
            dirtied: bytes("dirtied"),
            written: bytes("written"),
            direct: bytes("direct"),
            allocated: bytes("allocated"),
            read: bytes("read"),
        }
    }
}

impl Daemon {
    /// The entry of `awc status` for the volume at `path`, or null.
    #[track_caller]
    pub fn volume(&self, path: &str) -> Value {
        let found = self.entries("status", "volumes", "path", path).pop();
        found.unwrap_or_default()
    }

    /// The entry of `awc tenants` for `name`, or null.
    #[track_caller]
    pub fn tenant(&self, name: &str) -> Value {
        let found = self.entries("tenants", "tenants", "name", name).pop();
        found.unwrap_or_default()
    }

    /// The entry of `awc status` for a probe, or null.
    #[track_caller]
    pub fn probe(&self, name: &str) -> Value {
        let found = self.entries("status", "probes", "name", name).pop();
        found.unwrap_or_default()
    }

    /// The recorded changes of this volume's level, oldest first.
    #[track_caller]
    pub fn transitions(&self, volume: &Volume) -> Vec<Value> {
        self.entries("status", "transitions", "volume", volume.name())
    }

    /// Waits until `volume` is at `level`, and returns its entry.
    #[track_caller]
    pub fn wait_for_level(&self, volume: &Volume, level: &str) -> Value {
        eventually_some(&format!("{} is at {level}", volume.name()), || {
            Some(self.volume(volume.name())).filter(|entry| entry["state"] == level)
        })
    }

    /// The entry of `awc tenant show` for `tenant`, or null.
    #[track_caller]
    pub fn standing(&self, tenant: &str) -> Value {
        let overview = self.awc(&["tenant", "show"]);
        let mut rows = overview["tenants"].as_array().unwrap().iter();
        let found = rows.find(|row| row["name"] == tenant);
        found.cloned().unwrap_or_default()
    }

    /// Waits until `tenant` is frozen, and returns its entry of `awc tenant show`.
    #[track_caller]
    pub fn wait_until_frozen(&self, tenant: &str) -> Value {
        eventually_some(&format!("{tenant} is frozen"), || {
            Some(self.standing(tenant)).filter(|row| row["frozen"] == true)
        })
    }

    /// How many times containment has taken `action`, such as `freeze`, since the daemon started.
    pub fn containment_actions(&self, action: &str) -> f64 {
        (self.scrape()).sum("awc_containment_actions_total", &[("action", action)])
    }

    #[track_caller]
    fn entries(&self, command: &str, list: &str, key: &str, value: &str) -> Vec<Value> {
        let mut entries: Vec<Value> =
            serde_json::from_value(self.awc(&[command])[list].take()).unwrap();
        entries.retain(|entry| entry[key] == value);
        entries
    }
}
