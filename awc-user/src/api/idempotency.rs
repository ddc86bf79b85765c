//! Idempotency keys. Requests with one key take turns; the first to succeed has its answer stored,
//! and the rest get that. A failure stores nothing, so the key can be tried again.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use axum::{
    body::{Body, to_bytes},
    extract::MatchedPath,
    http::{StatusCode, request::Parts},
    response::{IntoResponse, Response},
};
use parking_lot::Mutex;
use tokio::sync::watch;

use super::{admission::Ticket, caller::Caller, error::ApiError};
use crate::{
    config::{self, Shared},
    quota::limits,
    state::{
        State,
        idempotency::{self as table, Counts, Key, Record},
    },
    tenant::TenantId,
};

use awc_protocol::IDEMPOTENCY_KEY;
const REPLAYED: &str = "idempotency-replayed";
const MAX_KEY_BYTES: usize = 255;
const UPKEEP: Duration = Duration::from_secs(5);
/// What must work on a full disk. While the database takes no new key, theirs are kept in memory.
const WAYS_OUT: [&str; 5] = [
    "POST /v1/cache/unpin",
    "POST /v1/tenants/{tenant}/freeze",
    "POST /v1/tenants/{tenant}/thaw",
    "POST /v1/workspaces/{name}/remove",
    "POST /v1/workspaces/{name}/unmount",
];

type RequestHash = [u8; 32];

/// The request's key and what it asks for, if it has a key.
pub(super) fn asked_for(
    head: &Parts,
    body: &[u8],
    caller: &Caller,
    tenant: &TenantId,
) -> Result<Option<(Key, RequestHash)>, ApiError> {
    let mut given = head.headers.get_all(IDEMPOTENCY_KEY).iter();
    let Some(key) = given.next() else {
        return Ok(None);
    };
    let is_valid = |key: &&str| (1..=MAX_KEY_BYTES).contains(&key.len()) && given.next().is_none();
    let key = key.to_str().ok().filter(is_valid).ok_or_else(|| {
        ApiError::invalid(format!(
            "give one idempotency key, of 1 to {MAX_KEY_BYTES} ASCII characters"
        ))
    })?;
    let route = head.extensions.get::<MatchedPath>();
    let route = route.map_or(head.uri.path(), MatchedPath::as_str);
    let key = Key {
        tenant: tenant.clone(),
        principal: caller.principal(),
        operation: format!("{} {route}", head.method),
        key: key.into(),
    };
    // The tenant is part of the key already, whether or not the query spells it out.
    let query = head.uri.query().unwrap_or_default().split('&');
    let query = query.filter(|pair| !pair.is_empty() && !pair.starts_with("tenant="));
    let mut hasher = blake3::Hasher::new();
    for part in query.chain(["", head.uri.path()]) {
        hasher.update(part.as_bytes()).update(b"\n");
    }
    Ok(Some((key, hasher.update(body).finalize().into())))
}

pub(super) struct Keys {
    state: State,
    most: Shared,
    retention: Duration,
    /// Each channel closes when its turn ends.
    turns: Mutex<HashMap<Key, (RequestHash, watch::Sender<()>)>>,
    /// Results that the database could not take yet. It cannot take new keys then either, so these
    /// are only the ways out, and the operations that were under way.
    unsaved: Mutex<HashMap<Key, Record>>,
    /// Each tenant's stored keys, as of the last upkeep.
    pub counts: Mutex<Vec<(String, u64)>>,
    is_counted: AtomicBool,
}

/// The sole right to use a key, until dropped.
pub(super) struct Turn {
    keys: Arc<Keys>,
    key: Key,
    request_hash: RequestHash,
}

impl Keys {
    pub(super) fn new(state: State, settings: &config::Api) -> Self {
        Self {
            state,
            most: settings.keys,
            retention: settings.key_retention,
            turns: Mutex::default(),
            unsaved: Mutex::default(),
            counts: Mutex::default(),
            is_counted: AtomicBool::new(false),
        }
    }

    pub(super) async fn turn(
        self: &Arc<Self>,
        (key, request_hash): (Key, RequestHash),
        ticket: &Ticket,
    ) -> Result<Turn, ApiError> {
        let mut waiter = None;
        loop {
            let mut ended = {
                let mut turns = self.turns.lock();
                match turns.get(&key) {
                    Some((other, _)) if *other != request_hash => return Err(conflict(&key)),
                    Some((_, turn)) => turn.subscribe(),
                    None => {
                        turns.insert(key.clone(), (request_hash, watch::Sender::new(())));
                        let keys = self.clone();
                        return Ok(Turn {
                            keys,
                            key,
                            request_hash,
                        });
                    }
                }
            };
            if waiter.is_none() {
                waiter = Some(ticket.step_aside(&key.tenant)?);
            }
            let _ = ended.changed().await;
        }
    }

    /// Stores results that had to wait for room, deletes expired keys and counts the rest. It never returns.
    pub(super) async fn keep(self: Arc<Self>) {
        loop {
            tokio::time::sleep(UPKEEP).await;
            let unsaved = self.unsaved.lock().clone();
            for (key, record) in unsaved {
                self.save(key, record).await;
            }
            let swept = self.state.attempt(table::sweep).await == Some(true);
            if !self.is_counted.swap(true, Relaxed) || swept {
                match self.state.attempt(table::count).await {
                    Some(counts) => *self.counts.lock() = counts,
                    None => self.is_counted.store(false, Relaxed),
                }
            }
        }
    }

    async fn save(&self, key: Key, record: Record) {
        self.unsaved.lock().insert(key.clone(), record.clone());
        let (stored, retention) = (key.clone(), self.retention);
        let finish = move |database: &_| table::finish(database, (&stored, &record), retention);
        if self.state.attempt(finish).await.is_some() {
            self.unsaved.lock().remove(&key);
        }
    }

    async fn find(&self, key: &Key) -> Result<Option<Record>, ApiError> {
        if let Some(record) = self.unsaved.lock().get(key) {
            return Ok(Some(record.clone()));
        }
        let sought = key.clone();
        match (self
            .state
            .run(move |database| table::find(database, &sought)))
        .await
        {
            Err(_) if is_way_out(key) => Ok(None),
            found => Ok(found?),
        }
    }

    async fn begin(&self, key: Key, record: Record) -> Result<(), ApiError> {
        let (most, retention) = (self.most, self.retention);
        let has_room = move |Counts { all, tenant }| match () {
            () if tenant >= most.each => Err(limits::TENANT_KEYS.full(most.each, tenant + 1)),
            () if all >= most.all => Err(limits::KEYS.full(most.all, all + 1)),
            () => Ok(()),
        };
        let stored = key.clone();
        let begin =
            move |database: &_| table::begin(database, (&stored, &record), retention, has_room);
        if !is_way_out(&key) {
            return Ok(self.state.run(begin).await??);
        }
        Ok(self.state.attempt(begin).await.unwrap_or_else(|| {
            let unsaved = self.unsaved.lock();
            let own = unsaved.keys().filter(|other| other.tenant == key.tenant);
            has_room(Counts {
                all: unsaved.len() as u64,
                tenant: own.count() as u64,
            })
        })?)
    }
}

impl Turn {
    /// Does `work`, unless the key has a result already.
    pub(super) async fn once(
        self,
        work: impl Future<Output = Response>,
    ) -> Result<Response, ApiError> {
        let (keys, key) = (&self.keys, self.key.clone());
        let record = |response| Record {
            request_hash: self.request_hash,
            response,
        };
        match keys.find(&key).await? {
            Some(found) if found.request_hash != self.request_hash => return Err(conflict(&key)),
            Some(Record {
                response: Some(stored),
                ..
            }) => return replay(&stored),
            // A crash cut the first attempt short.
            Some(_) => {}
            None => keys.begin(key.clone(), record(None)).await?,
        }
        let (head, body) = work.await.into_parts();
        if !head.status.is_success() {
            // A row that stays is taken over by the next attempt.
            (keys
                .state
                .attempt(move |database| table::forget(database, &key)))
            .await;
            return Ok(Response::from_parts(head, body));
        }
        let body = to_bytes(body, usize::MAX)
            .await
            .map_err(ApiError::internal)?;
        let stored = [head.status.as_str().as_bytes(), &body].concat();
        keys.save(key, record(Some(stored))).await;
        Ok(Response::from_parts(head, body.into()))
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.keys.is_counted.store(false, Relaxed);
        self.keys.turns.lock().remove(&self.key);
    }
}

fn is_way_out(key: &Key) -> bool {
    WAYS_OUT.contains(&&*key.operation)
}

/// A stored answer is the three digits of its status, then its body.
fn replay(stored: &[u8]) -> Result<Response, ApiError> {
    let (status, body) = stored.split_at_checked(3).unwrap_or_default();
    let status = StatusCode::from_bytes(status).map_err(ApiError::internal)?;
    let headers = [("content-type", "application/json"), (REPLAYED, "true")];
    Ok((status, headers, Body::from(body.to_vec())).into_response())
}

fn conflict(key: &Key) -> ApiError {
    ApiError::conflict(format!(
        "the idempotency key {:?} was used for a different request; repeat that one, or use a new key",
        key.key
    ))
}
