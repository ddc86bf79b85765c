//! What a tenant has in the store: its snapshots, their names and their size.

use std::str::FromStr;

use bytes::Bytes;

use super::{
    Name, SnapshotId, StoreError, TenantStore,
    key::{Key, MANIFESTS, NAMES},
    record,
};

pub(super) const NAME_MAGIC: [u8; 4] = *b"AWCN";

impl TenantStore {
    /// Turns what a user typed, a name or a full id, into an id.
    pub(crate) async fn resolve(&self, name_or_id: &str) -> Result<SnapshotId, StoreError> {
        let id = match name_or_id.parse() {
            Ok(name) => self.named(&name).await?,
            Err(_) => name_or_id.parse().ok(),
        };
        id.ok_or_else(|| StoreError::NoSuchSnapshot(name_or_id.to_owned()))
    }

    pub(crate) async fn named(&self, name: &Name) -> Result<Option<SnapshotId>, StoreError> {
        let key = Key::Name(name.clone());
        let found = self.get_record(&key).await?;
        found
            .map(|bytes| record::open(NAME_MAGIC, &bytes, self.path(&key).as_ref()).map(SnapshotId))
            .transpose()
    }

    /// A manifest, checked against its id.
    pub(crate) async fn manifest(&self, id: SnapshotId) -> Result<Bytes, StoreError> {
        let key = Key::Manifest(id);
        match self.get_record(&key).await? {
            Some(bytes) if SnapshotId::of(&bytes) == id => Ok(bytes),
            Some(_) => Err(StoreError::Damaged {
                object: self.path(&key).to_string(),
                cause: "its hash does not match",
            }),
            None => Err(StoreError::NoSuchSnapshot(id.to_string())),
        }
    }

    /// Every name, sorted.
    pub(crate) async fn names(&self) -> Result<Vec<Name>, StoreError> {
        self.list(NAMES).await
    }

    /// Every snapshot, named or not, sorted.
    pub(crate) async fn snapshots(&self) -> Result<Vec<SnapshotId>, StoreError> {
        self.list(MANIFESTS).await
    }

    /// The size of all the tenant's objects, uploads in progress included. Lists them all.
    pub(crate) async fn stored_bytes(&self) -> Result<u64, StoreError> {
        self.fold(&self.prefix, |sum: &mut u64, object| {
            *sum = sum.saturating_add(object.size)
        })
        .await
    }

    async fn list<T: FromStr + Ord>(&self, directory: &str) -> Result<Vec<T>, StoreError> {
        let mut found = self
            .fold(
                &self.prefix.clone().join(directory),
                |found: &mut Vec<T>, object| {
                    found.extend(
                        object
                            .location
                            .filename()
                            .and_then(|name| name.parse().ok()),
                    );
                },
            )
            .await?;
        found.sort_unstable();
        Ok(found)
    }
}
