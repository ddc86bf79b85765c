//! Imports, copies and checkpoints. Each holds a slot, and every object that it writes passes the reserve and
//! the quotas first.

use std::{
    collections::VecDeque,
    io::{self, Read},
    sync::Arc,
};

use bytes::{Buf, Bytes};
use futures_util::{Stream, StreamExt};
use tokio::runtime::Handle;

use super::{Error, Repository, Slot, slots::Halt, usage::Claim};
use crate::{
    storage::{
        fetch::Limit,
        store::{IfTaken, Name, PACKS_IN_FLIGHT, Upload, WriteCheck},
    },
    tenant::TenantId,
};
use awc_snapshot::{Check, Imported, Published, Sink, Snapshot};

/// Where a new snapshot goes.
#[derive(Clone)]
pub(crate) struct Target {
    pub tenant: TenantId,
    pub name: Name,
    pub if_taken: IfTaken,
}

impl Repository {
    /// Publishes the plain tar in `stream`, unless that ends in an error or this future is dropped.
    pub(crate) async fn import(
        self: &Arc<Self>,
        target: Target,
        stream: impl Stream<Item = io::Result<Bytes>> + Unpin + Send + 'static,
    ) -> Result<Imported, Error> {
        let limits = self.settings.limits;
        self.upload(target, move |upload, halt| {
            awc_snapshot::import(Incoming::new(stream, halt), upload, limits)
        })
        .await
    }

    /// Like [`Self::import`], for a tar of changes to the snapshot with the manifest `base`.
    /// `pin` keeps that snapshot in the store, and is dropped once the upload has ended.
    pub(crate) async fn import_changes(
        self: &Arc<Self>,
        target: Target,
        base: &[u8],
        pin: impl Send + 'static,
        stream: impl Stream<Item = io::Result<Bytes>> + Unpin + Send + 'static,
    ) -> Result<Published, Error> {
        let limits = self.settings.limits;
        let base = Snapshot::open(base, self.remote(&target.tenant).await?, limits)?;
        self.upload(target, move |upload, halt| {
            let _pin = pin;
            awc_snapshot::apply_changes(Incoming::new(stream, halt), &base, upload, limits)
        })
        .await
    }

    /// The copy counts against the quotas of the tenant that gets it.
    pub(crate) async fn copy(
        self: &Arc<Self>,
        from: &TenantId,
        name_or_id: &str,
        target: Target,
    ) -> Result<Published, Error> {
        let source = self.open_uncached(from, name_or_id).await?;
        self.upload(target, move |upload, _| awc_snapshot::copy(&source, upload))
            .await
    }

    async fn upload<T: Send + 'static>(
        self: &Arc<Self>,
        target: Target,
        write: impl FnOnce(Sink<'_>, &Halt) -> Result<T, awc_snapshot::Error> + Send + 'static,
    ) -> Result<T, Error> {
        let slot = self.uploads.take(&target.tenant).await?;
        let this = self.clone();
        slot.run(move |halt| {
            let store = halt.wait(this.tenant_store(&target.tenant))??;
            this.admitting(&target.tenant, halt, |check| {
                let upload = Upload::begin(
                    &store,
                    &Handle::current(),
                    target.name,
                    target.if_taken,
                    check,
                )?;
                Ok(write(Box::new(upload), halt)?)
            })
        })
        .await
    }

    /// Blocks. `write` gets the check for its upload, and one that fails once it has lost its slot
    /// or the caller's `own`.
    pub(crate) fn with_upload_slot<T, E: From<Error>>(
        &self,
        tenant: &TenantId,
        own: &Slot,
        write: impl FnOnce(WriteCheck<'_>, Check<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        let slot = Handle::current().block_on(self.uploads.take(tenant))?;
        let halt = slot.halt();
        let goes_on = || {
            (halt.check().and(own.halt().check()))
                .map_err(|halted| awc_snapshot::Error::Source(halted.into()))
        };
        self.admitting(tenant, halt, |check| write(check, &goes_on))
    }

    fn admitting<T, E: From<Error>>(
        &self,
        tenant: &TenantId,
        halt: &Halt,
        write: impl FnOnce(WriteCheck<'_>) -> Result<T, E>,
    ) -> Result<T, E> {
        let begin = || {
            if let Some(reserve) = &self.store_reserve {
                reserve.check()?;
            }
            let remote = halt.wait(self.remote(tenant))??;
            let quota = self.settings.quotas.max_store_bytes(tenant);
            halt.wait(self.usage.claim(&remote, quota))?
        };
        let (mut claim, mut promises) = (begin()?, VecDeque::new());
        let written = write(&mut |bytes| {
            halt.check()?;
            // The upload has waited for all but these.
            promises.truncate(PACKS_IN_FLIGHT - 1);
            if let Some(reserve) = &self.store_reserve {
                promises.push_front(reserve.promise(bytes).map_err(Error::from)?);
            }
            Ok(self.admit(&mut claim, bytes)?)
        })?;
        claim.keep();
        Ok(written)
    }

    fn admit(&self, claim: &mut Claim, bytes: u64) -> Result<(), Error> {
        let limit = Limit {
            key: "quota.max_upload_bytes",
            value: self.settings.quotas.max_upload_bytes,
            observed: claim.bytes() + bytes,
        };
        match limit.observed > limit.value {
            true => Err(Error::Full(limit)),
            false => claim.grow(bytes),
        }
    }
}

struct Incoming<'a, S> {
    stream: S,
    piece: Bytes,
    halt: &'a Halt,
}

impl<'a, S> Incoming<'a, S> {
    fn new(stream: S, halt: &'a Halt) -> Self {
        Self {
            stream,
            piece: Bytes::new(),
            halt,
        }
    }
}

impl<S: Stream<Item = io::Result<Bytes>> + Unpin> Read for Incoming<'_, S> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.piece.is_empty() {
            match self
                .halt
                .wait(self.stream.next())
                .map_err(io::Error::other)?
            {
                Some(piece) => self.piece = piece?,
                None => return Ok(0),
            }
        }
        (&mut self.piece).reader().read(buffer)
    }
}
