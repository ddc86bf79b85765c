//! Makes sure that an upper from an earlier daemon is used only with the store that it was made in.
//! In any other store its base is missing, and a workspace of the same name is somebody else's.

use super::{Lease, LeaseError, LeaseState};
use crate::storage::store::{StoreError, StoreId, key::Key};

/// What is known of the store that an upper was made in, until that has been checked.
#[derive(Clone, Copy)]
pub(super) struct OriginStore(Option<StoreId>);

impl Lease {
    /// Makes every call fail with [`LeaseError::OtherStore`] unless the store is the upper's own.
    /// `store` is `None` for an upper that was made in a store with no identity.
    pub(crate) fn made_in(mut self, store: Option<StoreId>) -> Self {
        self.state.get_mut().unchecked_store = Some(OriginStore(store));
        self
    }

    /// Checks that the store is the upper's own. After one success it sends no more requests.
    pub(crate) async fn check_store(&self) -> Result<(), StoreError> {
        self.check_origin(&mut *self.state.lock().await).await
    }

    pub(super) async fn check_origin(&self, state: &mut LeaseState) -> Result<(), StoreError> {
        if let Some(origin) = state.unchecked_store
            && !self.is_origin(origin).await?
        {
            let (name, location) = (self.name(), self.store().location.to_string());
            return Err(LeaseError::OtherStore { name, location }.into());
        }
        state.unchecked_store = None;
        Ok(())
    }

    /// The upper's own pin is proof too, so that losing the identity object locks nobody out.
    async fn is_origin(&self, OriginStore(expected): OriginStore) -> Result<bool, StoreError> {
        let store = self.store();
        if store.size_of(&Key::Pin(self.base_pin())).await?.is_some() {
            return Ok(true);
        }
        Ok(match expected {
            Some(_) => store.identity().await? == expected,
            None => store.has_manifest(self.base).await?,
        })
    }
}
