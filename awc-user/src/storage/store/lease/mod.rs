//! One upper's dealings with the store: the workspace's lease, its head, and the upper's pins.
//!
//! Taking the lease, publishing and giving up are all the creation of the workspace's next
//! numbered record, decided on the one before it. So a writer that missed anything loses, however
//! long it was paused, and no clock decides who may publish.
//!
//! A write that failed may still land. Every call may therefore be dropped or fail at any point:
//! the next one reads what happened, and a pin is deleted only once the number that such a write
//! was aimed at has been taken.

mod chain;
mod entry;
mod error;
mod origin_store;
mod publish;

use std::time::Duration;

use tokio::sync::Mutex;

pub(super) use self::entry::{millis, now};
pub(crate) use self::{
    chain::{Chain, Status},
    entry::{Entry, Label, Phase, RequestKey, Token},
    error::LeaseError,
    publish::Checkpoint,
};
use super::{Name, StoreError, TenantStore, pin::Pin};
use awc_snapshot::SnapshotId;

#[derive(Clone, Debug)]
pub(crate) struct Terms {
    pub host: String,
    pub expiry: Duration,
    /// How far back a publication is looked for by its key.
    pub key_retention: Duration,
}

pub(crate) struct Lease {
    chain: Chain,
    token: Token,
    base: SnapshotId,
    terms: Terms,
    seen: Mutex<Seen>,
}

#[derive(Default)]
struct Seen {
    last: Option<Entry>,
    /// When our lease runs out, as far as this process knows of its renewals.
    renewed_until: u64,
    /// A record of ours may be on its way.
    is_unsure: bool,
    /// A publication of ours may have been cut short.
    has_leftovers: bool,
    keys: publish::Keys,
    unchecked: Option<origin_store::OriginStore>,
}

/// Why an upper's base may be relied on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    /// It is a snapshot that has not been removed, for a new workspace.
    Snapshot,
    /// It is the workspace's head.
    Head,
}

impl Lease {
    /// For a token that has not been used.
    pub(crate) fn new(chain: Chain, token: Token, base: SnapshotId, terms: Terms) -> Self {
        Self {
            chain,
            token,
            base,
            terms,
            seen: Mutex::default(),
        }
    }

    /// For a token under which an earlier process may have left anything half done.
    pub(crate) fn found(mut self) -> Self {
        let seen = self.seen.get_mut();
        (seen.is_unsure, seen.has_leftovers) = (true, true);
        self
    }

    pub(crate) fn chain(&self) -> &Chain {
        &self.chain
    }

    pub(crate) fn store(&self) -> &TenantStore {
        &self.chain.store
    }

    fn name(&self) -> Name {
        self.chain.name.clone()
    }

    /// Keeps the base until [`Self::leave`]. Nothing may be built on it before this has succeeded.
    pub(crate) async fn pin(&self, origin: Origin) -> Result<(), StoreError> {
        self.check_store().await?;
        self.put_pin(&self.base_pin(), 0, None).await?;
        match origin {
            Origin::Snapshot if self.store().is_published(self.base).await? => Ok(()),
            Origin::Snapshot => Err(StoreError::NoSuchSnapshot(self.base.to_string())),
            Origin::Head if self.chain.live().await?.head() == Some(self.base) => Ok(()),
            Origin::Head => Err(LeaseError::Moved(self.name()).into()),
        }
    }

    /// Takes the lease of a workspace that does not exist yet.
    pub(crate) async fn start(&self) -> Result<Entry, StoreError> {
        self.take_if(true).await
    }

    /// Takes the lease, unless it is held or the head holds work that this upper lacks.
    pub(crate) async fn take(&self) -> Result<Entry, StoreError> {
        self.take_if(false).await
    }

    /// Whether this upper has all that is in the record's head.
    pub(crate) fn follows(&self, last: &Entry) -> bool {
        last.head() == Some(self.base) || last.author == self.token
    }

    async fn take_if(&self, is_new: bool) -> Result<Entry, StoreError> {
        self.store().check_conditions().await?;
        let seen = &mut *self.seen.lock().await;
        loop {
            self.refresh(seen).await?;
            if let Some(last) = seen.last.filter(|last| last.head().is_some()) {
                if last.holder != self.token {
                    if is_new {
                        return Err(LeaseError::Exists(self.name()).into());
                    }
                    self.chain.check_free(last).await?;
                }
                if !self.follows(&last) {
                    return Err(LeaseError::Moved(self.name()).into());
                }
            }
            if let Some(taken) = self.append(seen, self.next_generation(seen)?).await? {
                return Ok(taken);
            }
        }
    }

    /// Extends the lease, or fails with [`LeaseError::Lost`].
    pub(crate) async fn renew(&self) -> Result<Entry, StoreError> {
        let seen = &mut *self.seen.lock().await;
        let confirmed = self.confirm(seen).await;
        // No record is ever deleted, so a store that has none is not all there, and may come back.
        if matches!(confirmed, Err(StoreError::Lease(LeaseError::Lost { .. })))
            && seen.last.is_none()
        {
            let object = format!("the lease of {}", self.name());
            return Err(StoreError::Missing { object });
        }
        let (held, until) = (confirmed?, self.expiry());
        self.chain.renew(&held, until).await?;
        seen.renewed_until = until;
        Ok(held)
    }

    /// Lets others take the lease at once. It does nothing to a lease that is not ours.
    pub(crate) async fn release(&self) -> Result<(), StoreError> {
        let seen = &mut *self.seen.lock().await;
        self.give_up(seen, Phase::Released).await
    }

    /// For an upper that has been deleted: releases the lease and deletes the pins. With
    /// `ends_workspace` it frees the name too, unless another upper has had the lease since.
    pub(crate) async fn leave(&self, ends_workspace: bool) -> Result<(), StoreError> {
        let seen = &mut *self.seen.lock().await;
        let phase = match ends_workspace {
            true => Phase::Removed,
            false => Phase::Released,
        };
        self.fence(seen).await?;
        self.give_up(seen, phase).await?;
        self.clear_leftovers(seen).await?;
        self.store().unpin(&self.base_pin()).await
    }

    /// Whether the store has `snapshot` and will keep it until somebody removes it.
    pub(crate) async fn is_kept(&self, snapshot: SnapshotId) -> Result<bool, StoreError> {
        let seen = &mut *self.seen.lock().await;
        self.has(seen, snapshot).await
    }

    async fn has(&self, seen: &mut Seen, snapshot: SnapshotId) -> Result<bool, StoreError> {
        self.refresh(seen).await?;
        Ok(seen.last.and_then(|last| last.head()) == Some(snapshot)
            || self.store().is_published(snapshot).await?)
    }

    async fn give_up(&self, seen: &mut Seen, phase: Phase) -> Result<(), StoreError> {
        loop {
            self.refresh(seen).await?;
            let is_due = |last: &Entry| match phase {
                Phase::Removed => last.holder == self.token && last.head().is_some(),
                _ => last.is_held_by(self.token),
            };
            if !seen.last.as_ref().is_some_and(is_due) {
                return Ok(());
            }
            let mut next = Entry::after(seen.last.as_ref())?;
            next.phase = phase as u8;
            self.append(seen, next).await?;
        }
    }

    /// The newest record, which is ours and has not expired. A lease that ran out while nobody
    /// wanted it is taken again, as a new generation.
    async fn confirm(&self, seen: &mut Seen) -> Result<Entry, StoreError> {
        self.store().check_conditions().await?;
        loop {
            self.refresh(seen).await?;
            match seen.last {
                Some(last) if !last.is_held_by(self.token) => {
                    let (name, now) = (self.name(), last.to_string());
                    return Err(LeaseError::Lost { name, now }.into());
                }
                None => {
                    let (name, now) = (self.name(), "was never taken".to_owned());
                    return Err(LeaseError::Lost { name, now }.into());
                }
                Some(last) if now() < seen.renewed_until.max(last.expires_at.get()) => {
                    return Ok(last);
                }
                Some(last) => {
                    // An earlier process may have renewed it.
                    seen.renewed_until = self.chain.status_of(last).await?.expires_at;
                    if now() < seen.renewed_until {
                        return Ok(last);
                    }
                    if let Some(taken) = self.append(seen, self.next_generation(seen)?).await? {
                        return Ok(taken);
                    }
                }
            }
        }
    }

    /// Makes sure that no record of ours can land any more, by taking the number it would have.
    async fn fence(&self, seen: &mut Seen) -> Result<(), StoreError> {
        if !seen.is_unsure {
            return Ok(());
        }
        match self.store().check_conditions().await {
            // No record was ever sent to such a server.
            Err(StoreError::Lease(LeaseError::Unconditional)) => Ok(()),
            checked => {
                checked?;
                self.refresh(seen).await?;
                let repeat = Entry::after(seen.last.as_ref())?;
                self.append(seen, repeat).await.map(drop)
            }
        }
    }

    async fn refresh(&self, seen: &mut Seen) -> Result<(), StoreError> {
        self.check_origin(seen).await?;
        seen.last = self.chain.newest(seen.last).await?;
        Ok(())
    }

    /// `None` if another record got the number.
    async fn append(&self, seen: &mut Seen, next: Entry) -> Result<Option<Entry>, StoreError> {
        seen.is_unsure = true;
        let is_ours = self.chain.append(&next).await?;
        // Any earlier write of ours was for this number or a lower one.
        seen.is_unsure = false;
        if is_ours {
            seen.last = Some(next);
        }
        Ok(is_ours.then_some(next))
    }

    fn next_generation(&self, seen: &Seen) -> Result<Entry, StoreError> {
        let mut next = Entry::after(seen.last.as_ref())?;
        if next.head().is_none() {
            (next.head, next.author) = (self.base.0, self.token);
        }
        next.phase = Phase::Held as u8;
        next.generation += 1;
        next.holder = self.token;
        next.host = Label::new(&self.terms.host);
        next.expires_at = self.expiry().into();
        Ok(next)
    }

    fn expiry(&self) -> u64 {
        now().saturating_add(millis(self.terms.expiry))
    }

    fn base_pin(&self) -> Pin {
        Pin {
            holder: self.token,
            snapshot: self.base,
            reused: None,
        }
    }
}
