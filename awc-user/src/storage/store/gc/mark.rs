//! One reading of the store, in the order that the module's header argues for.

use awc_snapshot::FormatError;
use std::collections::{BTreeSet, HashMap};

use futures_util::{StreamExt, TryStreamExt, stream};

use super::{Collected, Kept, REQUESTS_AT_ONCE, Sweep};
use crate::storage::store::{
    Name, StoreError, TenantStore,
    key::{Key, MANIFESTS, PACKS},
    lease::{millis, now},
    outcome::Outcome,
    pin::Pin,
};
use awc_snapshot::{BlockSource, Error, Manifest, PackId, Reach, SnapshotId, UploadId};

/// What is dead.
#[derive(Default)]
pub(super) struct Marks {
    pub manifests: Vec<Key>,
    pub packs: Vec<Key>,
    pub report: Collected,
}

enum Root {
    Head(Name),
    Pin(Pin),
}

impl Marks {
    pub(super) async fn read(
        store: &TenantStore,
        source: &impl BlockSource,
        sweep: Sweep,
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
        let ids = Vec::from_iter(
            manifests
                .iter()
                .map(|(id, _)| *id)
                .filter(|id| !is_dead(id)),
        );
        let writers: HashMap<_, _> = each(ids, |id| writer(store, id)).await?;
        let writer = |id| writers.get(id).copied().flatten();
        let mut last_writes = HashMap::new();
        let written = (packs.iter().map(|(pack, stat)| (pack.upload, stat))).chain(
            manifests
                .iter()
                .filter_map(|(id, stat)| Some((writer(id)?, stat))),
        );
        for (upload, stat) in written {
            let at: &mut u64 = last_writes.entry(upload).or_default();
            *at = stat.written_at.max(*at);
        }
        let uploads = Vec::from_iter(last_writes.keys().copied());
        let snapshots: HashMap<_, _> = (writers
            .iter()
            .filter_map(|(id, upload)| Some(((*upload)?, *id))))
        .collect();
        let decide = |id| {
            outcome(
                store,
                id,
                last_writes[&id],
                snapshots.get(&id),
                &in_use,
                sweep,
            )
        };
        let outcomes = each(uploads, decide).await?;

        let (mut reach, mut marked) = (Reach::default(), BTreeSet::new());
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

        let mut marks = Self::default();
        for (id, root) in &roots {
            match (describe(store, *id, root).await?, marked.contains(id)) {
                (None, false) => return Err(StoreError::Unsettled.into()),
                (kept, true) => marks.report.kept.extend(kept),
                // Either the store has lost the manifest, of which an upper has a copy, or the pin
                // never counted. The snapshot's own packs stay until the pin goes.
                (kept, false) if without_manifest.contains(id) => marks.report.kept.extend(kept),
                // The snapshot had been collected when it was pinned, so the pin never counted.
                (Some(_), false) => {}
            }
        }
        let is_accounted_for = |id| removed.contains(id) || marked.contains(id);
        if !store.removed().await?.iter().all(is_accounted_for) {
            return Err(StoreError::Unsettled.into());
        }

        for (id, stat) in &manifests {
            if is_dead(id)
                || writer(id).is_some_and(|upload| outcomes[&upload] == Some(Outcome::Abandoned))
            {
                marks.manifests.push(Key::Manifest(*id));
                marks.report.snapshots += 1;
                marks.report.bytes += stat.bytes;
            }
        }
        for (pack, stat) in packs {
            let may_go = match outcomes[&pack.upload] {
                Some(Outcome::Published(id)) => !without_manifest.contains(&id),
                outcome => outcome.is_some(),
            };
            if may_go && !reach.needs(&pack) {
                marks.packs.push(Key::Pack(pack));
                marks.report.packs += 1;
                marks.report.bytes += stat.bytes;
            }
        }
        marks.report.unfinished = outcomes.values().filter(|known| known.is_none()).count() as u64;
        Ok(marks)
    }
}

/// Steps (b) to (d).
async fn roots(store: &TenantStore) -> Result<Vec<(SnapshotId, Root)>, StoreError> {
    let newest = |name: Name| async move { store.chain(&name).newest(None).await };
    let before = each(store.workspaces().await?, newest).await?;
    let mut roots = Vec::new();
    for pin in store.pins().await? {
        let ids = [Some(pin.snapshot), pin.reused].into_iter().flatten();
        roots.extend(ids.map(|id| (id, Root::Pin(pin))));
    }
    let since = |name: Name| {
        let first = before.get(&name).copied().flatten();
        async move {
            let mut entries = store
                .chain(&name)
                .since(first.map_or(0, |first| first.number()))
                .await?;
            entries.extend(first);
            Ok(BTreeSet::from_iter(
                entries.iter().filter_map(|entry| entry.head()),
            ))
        }
    };
    for (name, heads) in each(store.workspaces().await?, since).await? {
        roots.extend(heads.into_iter().map(|id| (id, Root::Head(name.clone()))));
    }
    Ok(roots)
}

/// `None` if the root has gone.
async fn describe(
    store: &TenantStore,
    snapshot: SnapshotId,
    root: &Root,
) -> Result<Option<Kept>, StoreError> {
    Ok(match root {
        Root::Head(name) => {
            let last = store.chain(name).newest(None).await?;
            (last.and_then(|last| last.head()) == Some(snapshot)).then(|| Kept {
                snapshot,
                workspace: name.to_string(),
                pin: None,
            })
        }
        Root::Pin(pin) => store.note(pin).await?.map(|note| Kept {
            snapshot,
            workspace: note.workspace.text(),
            pin: Some((note.host.text(), store.path(&Key::Pin(*pin)).to_string())),
        }),
    })
}

/// `None` if the manifest has gone since it was listed.
async fn writer(store: &TenantStore, id: SnapshotId) -> Result<Option<UploadId>, StoreError> {
    match store.manifest(id).await {
        Err(StoreError::NoSuchSnapshot(_)) => Ok(None),
        manifest => Ok(Some(Manifest::upload_of(&manifest?)?)),
    }
}

/// `snapshot` is the manifest that the upload wrote, if any. `in_use` has the heads and the bases.
async fn outcome(
    store: &TenantStore,
    upload: UploadId,
    last_write: u64,
    snapshot: Option<&SnapshotId>,
    in_use: &BTreeSet<SnapshotId>,
    sweep: Sweep,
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
    match now().saturating_sub(last_write) >= millis(sweep.abandon_after) {
        true if sweep.dry_run => Ok(Some(Outcome::Abandoned)),
        true => store.abandon(upload).await.map(Some),
        false => Ok(None),
    }
}

async fn has_name(store: &TenantStore, id: SnapshotId) -> Result<bool, StoreError> {
    let named = each(store.names().await?, |name| async move {
        match store.named(&name).await {
            Err(StoreError::Format(FormatError::Damaged { .. })) => Ok(None),
            named => named,
        }
    });
    Ok(named.await?.into_values().any(|named| named == Some(id)))
}

async fn each<K: Clone + Eq + std::hash::Hash, V, F: Future<Output = Result<V, StoreError>>>(
    keys: Vec<K>,
    read: impl Fn(K) -> F,
) -> Result<HashMap<K, V>, StoreError> {
    let reads = stream::iter(keys).map(|key| {
        let value = read(key.clone());
        async move { Ok((key, value.await?)) }
    });
    reads.buffered(REQUESTS_AT_ONCE).try_collect().await
}
