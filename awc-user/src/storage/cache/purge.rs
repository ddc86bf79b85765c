//! Deleting all that one tenant has in the cache, pinned or not.

use std::io;
use std::sync::Arc;

use super::entry::{Stamp, State};
use super::files;
use super::keeper::Keeper;
use super::tenants::Tenant;
use super::{Error, TenantCache, Usage};

impl TenantCache {
    /// Says what went, or in a dry run would go.
    pub(crate) async fn purge(&self, dry_run: bool) -> Result<Usage, Error> {
        self.cache.flush().await;
        let tenant = Arc::clone(&self.tenant);
        if !dry_run {
            let pins = tenant.lock().pins.clone();
            for pin in pins {
                self.unpin(&pin.name).await?;
            }
        }
        let purge = move |keeper: &mut Keeper| keeper.purge(&tenant, dry_run);
        Ok(self.cache.keep(purge).await?)
    }
}

impl Keeper<'_> {
    fn purge(&mut self, tenant: &Tenant, dry_run: bool) -> io::Result<Usage> {
        let mut gone = Usage::default();
        for (hash, entry) in (tenant.entries()).filter(|(_, entry)| entry.state == State::Present) {
            gone += Usage::one(entry.bytes.into());
            if !dry_run {
                files::remove(&self.cache.files.object(&tenant.id, &hash))?;
                tenant.lock().index.bury(&hash, false);
            }
        }
        if !dry_run {
            let quarantined = tenant.lock().index.quarantined.clone();
            (quarantined.keys()).try_for_each(|hash| self.release(tenant, hash))?;
            tenant.forget_before(Stamp::MAX);
        }
        Ok(gone)
    }
}
