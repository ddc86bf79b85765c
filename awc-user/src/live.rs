//! A setting that a reload of the config (SIGHUP) can replace while the daemon runs.

use std::sync::Arc;

use parking_lot::RwLock;

/// Clones share one value, so replacing it in the config replaces it for every reader.
#[derive(Debug, Default)]
pub(crate) struct Live<T>(Arc<RwLock<Arc<T>>>);

impl<T> Live<T> {
    pub(crate) fn get(&self) -> Arc<T> {
        self.0.read().clone()
    }

    pub(crate) fn replace_with(&self, newer: &Self) {
        let value = newer.get();
        *self.0.write() = value;
    }
}

impl<T> From<T> for Live<T> {
    fn from(value: T) -> Self {
        Self(Arc::new(RwLock::new(Arc::new(value))))
    }
}

impl<T> Clone for Live<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}
