//! What a tenant has in the store: its snapshots, their names and their size.

use std::str::FromStr;

use bytes::Bytes;
use object_store::ObjectMeta;

use super::{
    IfTaken, Name, StoreError, TenantStore,
    key::{Key, MANIFESTS, NAMES},
};
use awc_snapshot::{SnapshotId, envelope};

pub(super) const NAME_MAGIC: [u8; 4] = *b"AWCN";

#[derive(Clone, Copy)]
pub(super) struct Stat {
    pub bytes: u64,
    /// Milliseconds since 1970, on the server's clock.
    pub written_at: u64,
}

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
            .map(|bytes| {
                envelope::open(NAME_MAGIC, &bytes, self.path(&key).as_ref()).map(SnapshotId)
            })
            .transpose()
            .map_err(Into::into)
    }

    /// Succeeds too if the name is that snapshot's already.
    pub(crate) async fn give_name(
        &self,
        name: &Name,
        id: SnapshotId,
        if_taken: IfTaken,
    ) -> Result<(), StoreError> {
        let (key, pointer) = (Key::Name(name.clone()), envelope::seal(NAME_MAGIC, &id.0));
        match if_taken {
            IfTaken::Replace => self.put(&key, pointer.into()).await,
            IfTaken::Refuse if self.create(&key, &pointer).await? => Ok(()),
            IfTaken::Refuse => Err(StoreError::NameTaken(name.clone())),
        }
    }

    /// A manifest, checked against its id.
    pub(crate) async fn manifest(&self, id: SnapshotId) -> Result<Bytes, StoreError> {
        let key = Key::Manifest(id);
        match self.get_record(&key).await? {
            Some(bytes) if SnapshotId::of(&bytes) == id => Ok(bytes),
            Some(_) => Err(StoreError::damaged(
                self.path(&key),
                "its hash does not match",
            )),
            None => Err(StoreError::NoSuchSnapshot(id.to_string())),
        }
    }

    pub(crate) async fn has_manifest(&self, id: SnapshotId) -> Result<bool, StoreError> {
        let found = self.get_record(&Key::Manifest(id)).await?;
        Ok(found.is_some_and(|bytes| SnapshotId::of(&bytes) == id))
    }

    /// The snapshot's prefetch profile, unchecked.
    pub(crate) async fn profile(&self, id: SnapshotId) -> Result<Option<Bytes>, StoreError> {
        self.get_record(&Key::Profile(id)).await
    }

    pub(crate) async fn put_profile(
        &self,
        id: SnapshotId,
        record: Bytes,
    ) -> Result<(), StoreError> {
        self.put(&Key::Profile(id), record.into()).await
    }

    /// Every name, sorted.
    pub(crate) async fn names(&self) -> Result<Vec<Name>, StoreError> {
        self.list(NAMES).await
    }

    /// Every snapshot that has not been removed, named or not, sorted.
    pub(crate) async fn snapshots(&self) -> Result<Vec<SnapshotId>, StoreError> {
        let (mut ids, removed) = (self.list(MANIFESTS).await?, self.removed().await?);
        ids.retain(|id| removed.binary_search(id).is_err());
        Ok(ids)
    }

    /// The size of all the tenant's objects, uploads in progress included. Lists them all.
    pub(crate) async fn stored_bytes(&self) -> Result<u64, StoreError> {
        self.fold(&self.prefix, |sum: &mut u64, object| {
            *sum = sum.saturating_add(object.size)
        })
        .await
    }

    pub(super) async fn list<T: FromStr + Ord>(
        &self,
        directory: &str,
    ) -> Result<Vec<T>, StoreError> {
        let listed = self.listing(directory).await?;
        let mut found: Vec<T> = listed.into_iter().map(|(name, _)| name).collect();
        found.sort_unstable();
        Ok(found)
    }

    /// The objects whose names parse. Whatever else is there is not ours.
    pub(super) async fn listing<T: FromStr>(
        &self,
        directory: &str,
    ) -> Result<Vec<(T, Stat)>, StoreError> {
        let add = |found: &mut Vec<(T, Stat)>, object: ObjectMeta| {
            let stat = Stat {
                bytes: object.size,
                written_at: object
                    .last_modified
                    .timestamp_millis()
                    .try_into()
                    .unwrap_or(0),
            };
            let name = object
                .location
                .filename()
                .and_then(|name| name.parse().ok());
            found.extend(name.map(|name| (name, stat)));
        };
        self.fold(&self.prefix.clone().join(directory), add).await
    }

    /// Sorted.
    pub(super) async fn directories(&self, directory: &str) -> Result<Vec<Name>, StoreError> {
        let prefix = self.prefix.clone().join(directory);
        let list = || async {
            let listed = self.objects.list_with_delimiter(Some(&prefix)).await;
            listed.map_err(|error| StoreError::classify(&prefix, error))
        };
        let paths = self.retry(list).await?.common_prefixes;
        let mut names: Vec<Name> = paths
            .iter()
            .filter_map(|path| path.filename()?.parse().ok())
            .collect();
        names.sort_unstable();
        Ok(names)
    }
}
