//! Hosts, an operator and collectors on one store, paused and failed at random by a seed.

use std::{collections::BTreeSet, sync::Arc, thread};

use parking_lot::Mutex;
use zerocopy::IntoBytes;

use super::*;
use crate::{
    packer::{Packer, TreeWriter},
    store::{Checkpoint, Lease, Name, Origin, Sweep, Terms, Token, schedule::Schedule},
};

const SEEDS: u64 = 300;
const CLIENTS: usize = 5;
const SWEEP: Sweep = Sweep {
    dry_run: false,
    abandon_after: Duration::ZERO,
};

#[derive(Default)]
struct Seen {
    /// Oldest first.
    published: Vec<SnapshotId>,
    /// Each checkpoint that succeeded, with the generation that its writer had taken.
    heads: Vec<(Name, u64, SnapshotId)>,
    /// Uppers that were deleted while the store failed.
    debts: Vec<(Name, Token, SnapshotId)>,
    packs_collected: u64,
}

struct Client<'a> {
    seed: u64,
    store: TenantStore,
    direct: TenantStore,
    runtime: &'a Runtime,
    random: Seeded,
    seen: &'a Mutex<Seen>,
}

fn lease(store: &TenantStore, name: &Name, token: Token, base: SnapshotId) -> Lease {
    let terms = Terms {
        host: "host".into(),
        expiry: Duration::from_secs(3600),
        key_retention: Duration::from_secs(3600),
    };
    Lease::new(store.chain(name), token, base, terms)
}

impl Client<'_> {
    fn workspace(&mut self) -> Name {
        ["a", "b"][self.random.index(2)].parse().unwrap()
    }

    fn recent(&mut self) -> SnapshotId {
        let published = &self.seen.lock().published;
        published[published.len() - 1 - self.random.index(published.len().min(3))]
    }

    fn import(&mut self) {
        let tar = tar_of([file("f", &self.random.bytes(16))]);
        let (name, mut check) = ("base".parse().unwrap(), |_| Ok(()));
        let upload = Upload::begin(
            &self.store,
            self.runtime.handle(),
            name,
            IfTaken::Replace,
            &mut check,
        );
        if let Ok(imported) = import(&tar[..], upload.unwrap(), Limits::default()) {
            self.seen.lock().published.push(imported.snapshot.id);
        }
    }

    /// The life of one upper.
    fn host(&mut self) {
        let (name, token, runtime) = (self.workspace(), Token::new().unwrap(), self.runtime);
        let (base, origin) = match runtime.block_on(self.store.chain(&name).live()) {
            Ok(last) => (last.head().unwrap(), Origin::Head),
            Err(_) => (self.recent(), Origin::Snapshot),
        };
        let lease = Arc::new(lease(&self.store, &name, token, base));
        if runtime.block_on(lease.pin(origin)).is_ok() {
            if let Ok(taken) = runtime.block_on(lease.take()) {
                let mut last = None;
                for _ in 0..self.random.below(3) {
                    let moves_head = self.random.below(4) > 0;
                    let Ok(id) = self.checkpoint(&lease, last.unwrap_or(base), moves_head) else {
                        continue;
                    };
                    let mut seen = self.seen.lock();
                    seen.published.push(id);
                    seen.heads
                        .extend(moves_head.then(|| (name.clone(), taken.generation(), id)));
                    last = Some(id);
                }
            }
            self.assert_whole(base, "a pinned base");
        }
        if runtime
            .block_on(lease.leave(self.random.below(2) == 0))
            .is_err()
        {
            self.seen.lock().debts.push((name, token, base));
        }
    }

    /// Every chunk of `from`, where it lies, and one more.
    fn checkpoint(
        &mut self,
        lease: &Arc<Lease>,
        from: SnapshotId,
        moves_head: bool,
    ) -> Result<SnapshotId, Error> {
        let runtime = self.runtime;
        let checkpoint = Checkpoint {
            lease: lease.clone(),
            reused: Some(from),
            moves_head,
            key: None,
        };
        let mut check = |_| Ok(());
        let upload = Upload::checkpoint(checkpoint, runtime.handle(), None, &mut check)?;
        let manifest = runtime.block_on(self.store.manifest(from))?;
        let from = Snapshot::open(&manifest, self.store.clone(), Limits::default())?;
        let mut tree = TreeWriter::new(Packer::new(upload));
        tree.packer.push(self.random.bytes(16).into())?;
        let (mut cursor, mut last) = (runtime.block_on(from.scan(Vec::new()))?, None);
        while let Some(record) = runtime.block_on(cursor.next())? {
            tree.push(&record.key, &record.value)?;
            last = Some(record);
        }
        let last = last.unwrap();
        let (mut key, mut chunk) = (last.key.to_vec(), last.extent()?.chunk);
        key[6] += 1;
        chunk.block = tree.packer.locate(0)?;
        tree.push(&key, chunk.as_bytes())?;
        Ok(tree.publish(from.manifest().shape)?.id)
    }

    fn operate(&mut self) {
        match self.random.below(6) {
            0 => self.import(),
            1 => {
                let name = self.workspace();
                drop(self.runtime.block_on(self.store.chain(&name).revoke()));
            }
            _ => {
                let id = self.recent().to_string();
                drop(self.runtime.block_on(self.store.remove(&id)));
            }
        }
    }

    fn collect(&mut self) {
        if let Ok(collected) = self
            .runtime
            .block_on(self.store.collect(&self.store, SWEEP))
        {
            self.seen.lock().packs_collected += collected.packs;
        }
    }

    fn assert_whole(&self, id: SnapshotId, what: &str) {
        let read = self.runtime.block_on(async {
            let manifest = self.direct.manifest(id).await?;
            let snapshot = Snapshot::open(&manifest, self.direct.clone(), Limits::default())?;
            for (block, _) in snapshot.blocks().await? {
                block.fetch(&self.direct).await?;
            }
            Ok::<_, Error>(())
        });
        assert!(
            read.is_ok(),
            "seed {}: {what} is damaged: {read:?}",
            self.seed
        );
    }

    /// With everybody else gone, checks what is left and then removes all of it.
    fn audit(&mut self) {
        let (runtime, store) = (self.runtime, &self.direct);
        let seen = self.seen.lock();
        for name in runtime.block_on(store.workspaces()).unwrap() {
            let entries = runtime.block_on(store.chain(&name).since(0)).unwrap();
            if let Some(head) = entries.last().unwrap().head() {
                self.assert_whole(head, "a head");
            }
            for (_, generation, id) in seen.heads.iter().filter(|(of, ..)| *of == name) {
                let at = entries
                    .iter()
                    .position(|entry| entry.head() == Some(*id))
                    .unwrap();
                let before = (entries[at - 1].phase(), entries[at - 1].generation());
                assert_eq!(
                    before,
                    (crate::store::Phase::Held, *generation),
                    "seed {}",
                    self.seed
                );
            }
        }
        for (name, token, base) in &seen.debts {
            runtime
                .block_on(lease(store, name, *token, *base).found().leave(true))
                .unwrap();
        }
        for name in runtime.block_on(store.workspaces()).unwrap() {
            drop(runtime.block_on(store.chain(&name).remove()));
        }
        let listed = BTreeSet::from_iter(runtime.block_on(store.snapshots()).unwrap());
        for id in listed {
            if runtime.block_on(store.is_published(id)).unwrap() {
                self.assert_whole(id, "a snapshot");
                runtime.block_on(store.remove(&id.to_string())).unwrap();
            }
        }
        for id in &seen.published {
            assert!(
                runtime.block_on(store.removed()).unwrap().contains(id),
                "seed {}: {id} vanished",
                self.seed
            );
        }
        runtime.block_on(store.collect(store, SWEEP)).unwrap();
    }
}

#[test]
fn no_interleaving_loses_a_needed_pack_or_lets_a_stale_holder_publish() {
    let one_thread = |_| {
        tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .build()
            .unwrap()
    };
    let runtimes = Vec::from_iter((0..CLIENTS).map(one_thread));
    let (mut heads, mut packs_collected) = (0, 0);
    for seed in 0..SEEDS {
        let (schedule, seen) = (Schedule::new(seed, CLIENTS), Mutex::default());
        let client = |number: usize, store| Client {
            seed,
            store,
            direct: schedule.direct(),
            runtime: &runtimes[number % CLIENTS],
            random: Seeded::new(seed << 8 | number as u64),
            seen: &seen,
        };
        let mut alone = client(CLIENTS, schedule.direct());
        alone.import();
        let play = |number| {
            schedule.run(number, |store| {
                let mut client = client(number, store);
                match number {
                    0 | 1 => (0..6).for_each(|_| client.host()),
                    2 => (0..10).for_each(|_| {
                        client.operate();
                        client.host();
                    }),
                    _ => (0..5).for_each(|_| client.collect()),
                }
            });
        };
        thread::scope(|scope| {
            (0..CLIENTS).for_each(|number| drop(scope.spawn(move || play(number))))
        });
        schedule.land_late_writes();
        alone.audit();
        // A pin that lands after its writer has deleted it stays, and so does what it names.
        if schedule.count("pins") == 0 {
            assert_eq!(
                schedule.count("packs") + schedule.count("snapshots"),
                0,
                "seed {seed}"
            );
        }
        heads += seen.lock().heads.len() as u64;
        packs_collected += seen.lock().packs_collected;
    }
    assert!(
        heads > SEEDS && packs_collected > SEEDS,
        "{heads} heads, {packs_collected} packs"
    );
}
