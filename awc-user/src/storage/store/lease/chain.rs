//! A workspace's records in the store, as anybody may read and extend them.
//!
//! Record n + 1 is only ever created by someone who has read record n, and none is deleted. So the
//! numbers have no gaps, and whoever creates one knows that it followed the newest.

use std::{fmt, time::Duration};

use zerocopy::{IntoBytes, little_endian::U64};

use super::{
    LeaseError,
    entry::{Entry, Phase, now},
};
use crate::storage::store::{
    Name, StoreError, TenantStore,
    key::{Key, LEASES},
};
use awc_snapshot::envelope;
use awc_text::Visible;

const RENEWAL_MAGIC: [u8; 4] = *b"AWCR";

#[derive(Clone)]
pub(crate) struct Chain {
    pub(super) store: TenantStore,
    pub(super) name: Name,
}

/// The newest record, with what its holder's renewals add.
#[derive(Clone, Debug)]
pub(crate) struct Status {
    pub entry: Entry,
    /// Milliseconds since 1970, on the holder's clock.
    pub expires_at: u64,
}

impl Status {
    /// `None` unless it is held and has not expired.
    pub(crate) fn time_left(&self) -> Option<Duration> {
        let left = self.expires_at.checked_sub(now());
        left.filter(|_| self.entry.phase() == Phase::Held)
            .map(Duration::from_millis)
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (host, generation) = (self.host(), self.generation());
        let what = match self.phase() {
            Phase::Held => "is held by",
            Phase::Released => "was released by",
            Phase::Revoked => "was revoked from",
            Phase::Removed => return f.write_str("ended when the workspace was removed"),
        };
        write!(f, "{what} {} at generation {generation}", Visible(&host))
    }
}

impl TenantStore {
    pub(crate) fn chain(&self, name: &Name) -> Chain {
        Chain {
            store: self.clone(),
            name: name.clone(),
        }
    }

    /// Every name that a workspace has ever had, sorted.
    pub(crate) async fn workspaces(&self) -> Result<Vec<Name>, StoreError> {
        self.directories(LEASES).await
    }
}

impl Chain {
    pub(crate) async fn status(&self) -> Result<Option<Status>, StoreError> {
        match self.newest(None).await? {
            Some(entry) => self.status_of(entry).await.map(Some),
            None => Ok(None),
        }
    }

    /// Ends the lease, whoever holds it. One that is not held stays as it is.
    pub(crate) async fn revoke(&self) -> Result<Entry, StoreError> {
        self.store.check_conditions().await?;
        loop {
            let last = self.live().await?;
            if last.phase() != Phase::Held {
                return Ok(last);
            }
            if let Some(revoked) = self.end(&last, Phase::Revoked).await? {
                return Ok(revoked);
            }
        }
    }

    /// Frees the name of a workspace that nobody holds. Its snapshots and uppers stay.
    pub(crate) async fn remove(&self) -> Result<(), StoreError> {
        loop {
            let last = self.live().await?;
            self.store.check_conditions().await?;
            self.check_free(last).await?;
            if self.end(&last, Phase::Removed).await?.is_some() {
                return Ok(());
            }
        }
    }

    /// The newest record, of a workspace that exists.
    pub(crate) async fn live(&self) -> Result<Entry, StoreError> {
        let last = self.newest(None).await?;
        last.filter(|last| last.head().is_some())
            .ok_or_else(|| LeaseError::Unknown(self.name.clone()).into())
    }

    /// Refuses while somebody holds the lease and renews it.
    pub(crate) async fn check_free(&self, last: Entry) -> Result<(), StoreError> {
        match self.status_of(last).await?.time_left() {
            None => Ok(()),
            Some(left) => Err(LeaseError::Held {
                name: self.name.clone(),
                host: last.host(),
                left,
            }
            .into()),
        }
    }

    /// A record that was the newest at some moment of the call. It costs one read if `known` is.
    pub(crate) async fn newest(
        &self,
        mut known: Option<Entry>,
    ) -> Result<Option<Entry>, StoreError> {
        let (mut stride, mut absent) = (1, None);
        loop {
            let present = known.map_or(0, |entry| entry.number.get());
            let number = match absent {
                None => present + stride,
                Some(absent) if absent == present + 1 => return Ok(known),
                Some(absent) => present.midpoint(absent),
            };
            match self.get(number).await? {
                Some(entry) => (known, stride) = (Some(entry), stride * 2),
                None => absent = Some(number),
            }
        }
    }

    /// The records after number `after`, up to the newest.
    pub(crate) async fn since(&self, mut after: u64) -> Result<Vec<Entry>, StoreError> {
        let mut entries = Vec::new();
        while let Some(entry) = self.get(after + 1).await? {
            entries.push(entry);
            after += 1;
        }
        Ok(entries)
    }

    pub(super) async fn get(&self, number: u64) -> Result<Option<Entry>, StoreError> {
        let key = Key::Lease(self.name.clone(), number);
        let found = self.store.get_record(&key).await?;
        found
            .map(|bytes| Entry::decode(&bytes, number, self.store.path(&key).as_ref()))
            .transpose()
    }

    /// False if another writer got the number.
    pub(super) async fn append(&self, entry: &Entry) -> Result<bool, StoreError> {
        let key = Key::Lease(self.name.clone(), entry.number.get());
        self.store.create(&key, &entry.encode()).await
    }

    /// Each generation has its own object, so a late renewal cannot shorten a newer lease.
    pub(super) async fn renew(&self, entry: &Entry, until: u64) -> Result<(), StoreError> {
        let renewal = envelope::seal(RENEWAL_MAGIC, U64::new(until).as_bytes());
        self.store.put(&self.renewal(entry), renewal.into()).await
    }

    async fn end(&self, last: &Entry, phase: Phase) -> Result<Option<Entry>, StoreError> {
        let mut next = Entry::after(Some(last))?;
        next.phase = phase as u8;
        Ok(self.append(&next).await?.then_some(next))
    }

    pub(super) async fn status_of(&self, entry: Entry) -> Result<Status, StoreError> {
        let (key, mut expires_at) = (self.renewal(&entry), entry.expires_at.get());
        if entry.phase() == Phase::Held
            && let Some(bytes) = self.store.get_record(&key).await?
        {
            let renewed: U64 =
                envelope::open(RENEWAL_MAGIC, &bytes, self.store.path(&key).as_ref())?;
            expires_at = expires_at.max(renewed.get());
        }
        Ok(Status { entry, expires_at })
    }

    fn renewal(&self, entry: &Entry) -> Key {
        Key::Renewal(self.name.clone(), entry.generation())
    }
}
