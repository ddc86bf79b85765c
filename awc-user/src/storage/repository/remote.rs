//! Reads that go past the cache: names, manifests, and whole passes such as an export. They need no
//! local space and evict nothing. Each attempt holds a fetch permit, and no pause between two does.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use tokio::time::timeout;

use crate::{
    quota::limits,
    storage::{
        fetch::{Backoff, Limiter},
        store::{StoreError, TenantStore},
    },
    tenant::TenantId,
};
use awc_snapshot::{BlockKind, BlockRef, BlockSource, Error};

#[derive(Clone)]
pub(super) struct Remote {
    pub store: TenantStore,
    pub tenant: TenantId,
    pub limiter: Arc<Limiter>,
    pub deadline: Duration,
}

impl Remote {
    pub(super) async fn manifest(&self, name_or_id: &str) -> Result<Bytes, StoreError> {
        let id = self.read(None, || self.store.resolve(name_or_id)).await?;
        self.read(None, || self.store.manifest(id)).await
    }

    pub(super) async fn read<T, F>(
        &self,
        size: Option<u64>,
        attempt: impl Fn() -> F,
    ) -> Result<T, StoreError>
    where
        F: Future<Output = Result<T, StoreError>>,
    {
        let mut last = "the read was still queued or running".to_owned();
        let attempts = async {
            let mut backoff = Backoff::new();
            loop {
                last = match self.limiter.demand(&self.tenant, size).await {
                    Ok(_permit) => match attempt().await {
                        Err(error) if error.is_transient() => error.to_string(),
                        settled => return settled,
                    },
                    Err(refusal) => refusal.to_string(),
                };
                backoff.pause().await;
            }
        };
        let outcome = timeout(self.deadline, attempts).await;
        outcome.unwrap_or_else(|_| {
            limits::FETCH_DEADLINE.count();
            Err(StoreError::Late {
                deadline: self.deadline,
                last,
            })
        })
    }
}

impl BlockSource for Remote {
    async fn block(&self, block: &BlockRef, _: BlockKind) -> Result<Bytes, Error> {
        let attempt = || self.store.read_pack(block.pack(), block.range());
        block.decode(&self.read(Some(block.size()), attempt).await?)
    }
}
