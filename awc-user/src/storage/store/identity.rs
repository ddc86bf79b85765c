//! A store's identity is a random id at its root, which a copy of the store keeps. It tells the
//! store that an upper was made in from any other store that `store.url` may name later.

use std::{fmt, str::FromStr};

use object_store::path::Path;
use serde::{Deserialize, Serialize};

use super::{StoreError, TenantStore, key::random};
use awc_snapshot::envelope;

const MAGIC: [u8; 4] = *b"AWCI";
const OBJECT: &str = "identity";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct StoreId(#[serde(with = "hex")] [u8; 8]);

impl fmt::Display for StoreId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&hex::encode(self.0))
    }
}

impl FromStr for StoreId {
    type Err = hex::FromHexError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        hex::FromHex::from_hex(text).map(Self)
    }
}

impl TenantStore {
    /// `None` if the store has not been given an identity.
    pub(crate) async fn identity(&self) -> Result<Option<StoreId>, StoreError> {
        let found = self.get_sealed(MAGIC, &self.identity_path()).await?;
        Ok(found.map(StoreId))
    }

    /// Gives the store an identity unless it has one, and returns the identity that it then has.
    pub(crate) async fn create_identity(&self) -> Result<Option<StoreId>, StoreError> {
        let record = envelope::seal(MAGIC, &random()?[..size_of::<StoreId>()]);
        self.create_at(&self.identity_path(), &record).await?;
        self.identity().await
    }

    fn identity_path(&self) -> Path {
        self.root.clone().join(OBJECT)
    }
}
