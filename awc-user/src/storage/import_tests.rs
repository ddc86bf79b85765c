//! Tests of what imports and copies leave in a real directory store.

use std::fs;

use awc_snapshot::{Error, Limits, Snapshot, SnapshotId, Verified, copy, import};

use super::store::{IfTaken, Name, StoreError, TenantStore, Upload};
use crate::fuzz::ScratchStore;

fn tar_of_random_bytes(count: usize) -> Vec<u8> {
    let mut bytes = vec![0; count];
    blake3::Hasher::new().finalize_xof().fill(&mut bytes);
    ScratchStore::tar_of(&bytes)
}

async fn open(store: &TenantStore, id: SnapshotId) -> Result<Snapshot<TenantStore>, Error> {
    Snapshot::open(&store.manifest(id).await?, store.clone(), Limits::default())
}

async fn verify_base(store: &TenantStore, id: SnapshotId) -> Result<Verified, Error> {
    assert_eq!(store.resolve("base").await?, id);
    open(store, id).await?.verify().await
}

#[test]
fn flipped_bytes_in_the_store_name_their_object() {
    let scratch = ScratchStore::new();
    let id = scratch.import(&tar_of_random_bytes(5000)).unwrap().id;
    for prefix in ["packs", "snapshots", "names"] {
        let file = &scratch.files(prefix)[0];
        let name = file.file_name().unwrap().to_str().unwrap();
        let intact = fs::read(file).unwrap();
        let mut flipped = intact.clone();
        flipped[intact.len() / 2] ^= 1;
        for damaged in [&flipped, &intact[..intact.len() - 1]] {
            fs::write(file, damaged).unwrap();
            let verified = scratch.runtime.block_on(verify_base(&scratch.store, id));
            let error = verified.unwrap_err().to_string();
            assert!(error.contains(name) && error.contains("damaged"), "{error}");
        }
        fs::write(file, intact).unwrap();
    }
}

#[test]
fn a_refused_write_or_tar_removes_the_packs_before_it() {
    let (scratch, tar) = (ScratchStore::new(), tar_of_random_bytes(20 << 20));
    let (runtime, store, mut total) = (&scratch.runtime, &scratch.store, 0);
    let mut check = |bytes| {
        total += bytes;
        (total <= 17 << 20).then_some(()).ok_or("over quota".into())
    };
    let error = import(&tar[..], scratch.sink(store, &mut check), Limits::default()).unwrap_err();
    assert!(matches!(error.try_into(), Ok(StoreError::Refused(_))));
    assert_eq!(runtime.block_on(store.stored_bytes()).unwrap(), 0);

    let error = scratch.import(&tar[..19 << 20]).unwrap_err();
    assert!(matches!(error, Error::Truncated { .. }), "{error}");
    assert_eq!(runtime.block_on(store.stored_bytes()).unwrap(), 0);
}

#[test]
fn a_copy_for_another_tenant_needs_nothing_of_the_original() {
    let scratch = ScratchStore::new();
    let (runtime, other) = (&scratch.runtime, scratch.tenant("t2"));
    let id = scratch.import(&tar_of_random_bytes(5000)).unwrap().id;
    assert!(runtime.block_on(other.manifest(id)).is_err());
    let snapshot = runtime.block_on(open(&scratch.store, id)).unwrap();
    let copied = copy(&snapshot, scratch.sink(&other, &mut |_| Ok(()))).unwrap();
    let stored_bytes = runtime.block_on(other.stored_bytes()).unwrap();
    assert_eq!(stored_bytes, copied.stored_bytes);
    for pack in scratch.files("packs") {
        fs::remove_file(pack).unwrap();
    }
    runtime.block_on(verify_base(&other, copied.id)).unwrap();
}

#[test]
fn a_name_moves_only_when_asked_to() {
    let (scratch, name) = (ScratchStore::new(), "base".parse::<Name>().unwrap());
    let (runtime, store) = (scratch.runtime.handle(), &scratch.store);
    let mut ids = [0, 1].map(|_| scratch.import(&ScratchStore::tar_of(b"")).unwrap().id);
    runtime.block_on(async {
        assert_eq!(store.names().await.unwrap(), std::slice::from_ref(&name));
        assert_eq!(store.named(&name).await.unwrap(), Some(ids[1]));
        assert_eq!(store.resolve(&ids[0].to_string()).await.unwrap(), ids[0]);
        ids.sort();
        assert_eq!(store.snapshots().await.unwrap(), ids);
    });
    let mut allow = |_| Ok(());
    let refused = Upload::begin(store, runtime, name, IfTaken::Refuse, &mut allow);
    assert!(matches!(refused, Err(StoreError::NameTaken(_))));
}
