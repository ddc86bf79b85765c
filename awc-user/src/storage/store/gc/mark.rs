//! The mark phase of gc. It reads the store in the order that the proof in `gc/mod.rs` requires.

use std::collections::{BTreeSet, HashMap};

use awc_snapshot::{
    BlockSource, Error, FormatError, Manifest, PackId, ReachablePacks, SnapshotId, UploadId,
};
use futures_util::{StreamExt, TryStreamExt, stream};

use super::{GcOptions, GcReport, KeptSnapshot, REQUESTS_AT_ONCE};
use crate::storage::store::{
    Name, StoreError, TenantStore,
    key::{Key, MANIFESTS, PACKS},
    lease::{millis, now},
    outcome::Outcome,
    pin::Pin,
};

/// The objects that gc may delete.
#[derive(Default)]
pub(super) struct Garbage {
    pub manifests: Vec<Key>,
    pub packs: Vec<Key>,
    pub report: GcReport,
}

enum Root {
    Head(Name),
    Pin(Pin),
}

impl Garbage {
    pub(super) async fn read(
        store: &TenantStore,
        source: &impl BlockSource,
        options: GcOptions,
    ) -> Result<Self, Error> {
        let removed = BTreeSet::from_iter(store.removed().await?);
        let mut roots = roots(store).await?;
        let in_use = BTreeSet::from_iter(roots.iter().filter_map(|(id, root)| match root {
            Root::Pin(pin) if pin.reused.is_some() => None,
            _ => Some(*id),
        }));
        roots.retain(|(id, _)| removed.contains(id));
        let rooted = BTreeSet::from_iter(roots.iter().map(|(id, _)| *id));
        let is_dead = |id: &SnapshotId| removed.contains(id) && !rooted.contains(id);

        let packs = store.listing::<PackId>(PACKS).await?;
        let manifests = store.listing::<SnapshotId>(MANIFESTS).await?;
        let listed = manifests.iter().map(|(id, _)| *id);
        let ids = Vec::from_iter(listed.filter(|id| !is_dead(id)));
        let writers: HashMap<_, _> = read_each(ids, |id| writer(store, id)).await?;
        let writer = |id| writers.get(id).copied().flatten();
        let mut last_writes = HashMap::new();
        let of_packs = packs.iter().map(|(pack, stat)| (Some(pack.upload), stat));
        let of_manifests = manifests.iter().map(|(id, stat)| (writer(id), stat));
        for (upload, stat) in of_packs.chain(of_manifests) {
            let Some(upload) = upload else { continue };
            let at: &mut u64 = last_writes.entry(upload).or_default();
            *at = stat.written_at.max(*at);
        }
        let uploads = Vec::from_iter(last_writes.keys().copied());
        let by_upload = writers
            .iter()
            .filter_map(|(id, upload)| upload.zip(Some(*id)));
        let snapshots: HashMap<_, _> = by_upload.collect();
        let decide = |id| {
            let (last_write, snapshot) = (last_writes[&id], snapshots.get(&id));
            outcome(store, id, last_write, snapshot, &in_use, options)
        };
        let outcomes = read_each(uploads, decide).await?;

        let (mut reach, mut marked) = (ReachablePacks::default(), BTreeSet::new());
        let mut without_manifest = BTreeSet::new();
        for outcome in outcomes.values() {
            let id = match outcome {
                Some(Outcome::Published(id)) if !is_dead(id) => *id,
                _ => continue,
            };
            match store.manifest(id).await {
                Ok(manifest) => reach.add(&manifest, source).await?,
                Err(StoreError::NoSuchSnapshot(_)) if rooted.contains(&id) => {
                    without_manifest.insert(id);
                    continue;
                }
                Err(StoreError::NoSuchSnapshot(_)) => {
                    let object = store.path(&Key::Manifest(id)).to_string();
                    return Err(StoreError::Missing { object }.into());
                }
                Err(error) => return Err(error.into()),
            }
            marked.insert(id);
        }

        let mut garbage = Self::default();
        for (id, root) in &roots {
            match (describe(store, *id, root).await?, marked.contains(id)) {
                (None, false) => return Err(StoreError::GcRaced.into()),
                (kept, true) => garbage.report.kept.extend(kept),
                // Either the store has lost the manifest, of which an upper has a copy, or the pin
                // never counted. The snapshot's own packs stay until the pin goes.
                (kept, false) if without_manifest.contains(id) => garbage.report.kept.extend(kept),
                // The snapshot had been collected when it was pinned, so the pin never counted.
                (Some(_), false) => {}
            }
        }
        let is_accounted_for = |id| removed.contains(id) || marked.contains(id);
        if !store.removed().await?.iter().all(is_accounted_for) {
            return Err(StoreError::GcRaced.into());
        }

        for (id, stat) in &manifests {
            if is_dead(id)
                || writer(id).is_some_and(|upload| outcomes[&upload] == Some(Outcome::Abandoned))
            {
                garbage.manifests.push(Key::Manifest(*id));
                garbage.report.snapshots += 1;
                garbage.report.bytes += stat.bytes;
            }
        }
        for (pack, stat) in packs {
            let may_go = match outcomes[&pack.upload] {
                Some(Outcome::Published(id)) => !without_manifest.contains(&id),
                outcome => outcome.is_some(),
            };
            if may_go && !reach.needs(&pack) {
                garbage.packs.push(Key::Pack(pack));
                garbage.report.packs += 1;
                garbage.report.bytes += stat.bytes;
            }
        }
        garbage.report.unfinished =
            outcomes.values().filter(|known| known.is_none()).count() as u64;
        Ok(garbage)
    }
}

/// Finds the snapshots that heads and pins need. These are steps (b) to (d) of the proof.
async fn roots(store: &TenantStore) -> Result<Vec<(SnapshotId, Root)>, StoreError> {
    let newest = |name: Name| async move { store.chain(&name).newest(None).await };
    let before = read_each(store.workspaces().await?, newest).await?;
    let mut roots = Vec::new();
    for pin in store.pins().await? {
        let ids = [Some(pin.snapshot), pin.reused].into_iter().flatten();
        roots.extend(ids.map(|id| (id, Root::Pin(pin))));
    }
    let since = |name: Name| {
        let first = before.get(&name).copied().flatten();
        async move {
            let after = first.map_or(0, |first| first.number());
            let mut records = store.chain(&name).since(after).await?;
            records.extend(first);
            let heads = records.iter().filter_map(|record| record.head());
            Ok(BTreeSet::from_iter(heads))
        }
    };
    for (name, heads) in read_each(store.workspaces().await?, since).await? {
        roots.extend(heads.into_iter().map(|id| (id, Root::Head(name.clone()))));
    }
    Ok(roots)
}

/// Describes why a removed snapshot is kept. Returns `None` if the head or pin has gone since.
async fn describe(
    store: &TenantStore,
    snapshot: SnapshotId,
    root: &Root,
) -> Result<Option<KeptSnapshot>, StoreError> {
    Ok(match root {
        Root::Head(name) => {
            let last = store.chain(name).newest(None).await?;
            (last.and_then(|last| last.head()) == Some(snapshot)).then(|| KeptSnapshot {
                snapshot,
                workspace: name.to_string(),
                pin: None,
            })
        }
        Root::Pin(pin) => store
            .pin_details(pin)
            .await?
            .map(|pin_details| KeptSnapshot {
                snapshot,
                workspace: pin_details.workspace.text(),
                pin: Some((
                    pin_details.host.text(),
                    store.path(&Key::Pin(*pin)).to_string(),
                )),
            }),
    })
}

/// The upload that wrote a manifest, or `None` if the manifest has gone since it was listed.
async fn writer(store: &TenantStore, id: SnapshotId) -> Result<Option<UploadId>, StoreError> {
    match store.manifest(id).await {
        Err(StoreError::NoSuchSnapshot(_)) => Ok(None),
        manifest => Ok(Some(Manifest::upload_of(&manifest?)?)),
    }
}

/// Reads an upload's outcome, and abandons an upload that has none and has been idle for too long.
/// `snapshot` is the manifest that the upload wrote, if any. `in_use` has the heads and the bases.
async fn outcome(
    store: &TenantStore,
    upload: UploadId,
    last_write: u64,
    snapshot: Option<&SnapshotId>,
    in_use: &BTreeSet<SnapshotId>,
    options: GcOptions,
) -> Result<Option<Outcome>, StoreError> {
    if let Some(known) = store.outcome(upload).await? {
        return Ok(Some(known));
    }
    // Only a published snapshot is put to use, so here the store has lost the outcome.
    if let Some(&id) = snapshot
        && (in_use.contains(&id) || has_name(store, id).await?)
    {
        return Ok(Some(Outcome::Published(id)));
    }
    match now().saturating_sub(last_write) >= millis(options.abandon_after) {
        true if options.dry_run => Ok(Some(Outcome::Abandoned)),
        true => store.abandon(upload).await.map(Some),
        false => Ok(None),
    }
}

async fn has_name(store: &TenantStore, id: SnapshotId) -> Result<bool, StoreError> {
    let named = read_each(store.names().await?, |name| async move {
        match store.named(&name).await {
            Err(StoreError::Format(FormatError::Damaged { .. })) => Ok(None),
            named => named,
        }
    });
    Ok(named.await?.into_values().any(|named| named == Some(id)))
}

async fn read_each<
    K: Clone + Eq + std::hash::Hash,
    V,
    F: Future<Output = Result<V, StoreError>>,
>(
    keys: Vec<K>,
    read: impl Fn(K) -> F,
) -> Result<HashMap<K, V>, StoreError> {
    let reads = stream::iter(keys).map(|key| {
        let value = read(key.clone());
        async move { Ok((key, value.await?)) }
    });
    reads.buffered(REQUESTS_AT_ONCE).try_collect().await
}
