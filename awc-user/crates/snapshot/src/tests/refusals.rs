//! Bad input and breached limits are refused by name, and leave nothing in the store.

use super::*;

fn refusal(fixture: &Fixture, tar: &[u8], limits: Limits) -> Error {
    let error = fixture.import(tar, limits).unwrap_err();
    assert_eq!(fixture.stored_bytes(), 0, "{error}");
    error
}

#[test]
fn a_tar_cut_anywhere_is_truncated() {
    let fixture = Fixture::new();
    let sparse = EntryKind::File {
        size: 9000,
        regions: vec![0..512, 1024..1536],
    };
    let tar = tar_of([
        file("a", &[1; 700]),
        file(&"n".repeat(150), b""),
        (special("s", sparse).0, vec![1; 1024]),
    ]);
    for length in (0..tar.len()).step_by(64) {
        let error = refusal(&fixture, &tar[..length], Limits::default());
        assert!(
            matches!(error, Error::Truncated { .. }),
            "{length}: {error}"
        );
    }
    let packed = zstd::bulk::compress(&tar, 1).unwrap();
    let error = stream_tar(&packed[..packed.len() - 1], Vec::new(), drop).unwrap_err();
    assert!(error.to_string().contains("truncated"), "{error}");
}

#[test]
fn unsafe_paths_are_refused() {
    let fixture = Fixture::new();
    let link = |path, target: &str| special(path, EntryKind::HardLink(target.into()));
    for (entry, cause) in [
        (file("../x", b""), "leaves the root"),
        (file("d/../../x", b""), "leaves the root"),
        (file("/x", b""), "leaves the root"),
        (link("x", "../f"), "leaves the root"),
        (file("symlink/x", b""), "through a symlink"),
        (file("d/f/x", b""), "through a file"),
        (link("x", "symlink/f"), "no earlier entry"),
        (link("x", "d"), "cannot be a hard link"),
        (file("d", b""), "not empty"),
        (file(".", b""), "root must be a directory"),
        (special("x", EntryKind::Symlink(Vec::new())), "target"),
    ] {
        let tar = tar_of([
            file("d/f", b"x"),
            special("symlink", EntryKind::Symlink(b"d".into())),
            entry,
        ]);
        let error = refusal(&fixture, &tar, Limits::default());
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn each_limit_binds_writing_and_reading_at_its_value() {
    let link = special("a/link", EntryKind::HardLink(b"a/b/eight".into()));
    let tar = tar_of([
        file("a/b/eight", &[0; 8]),
        file("a/two", b"12"),
        link,
        file("a/two", b"12"),
    ]);
    for (limit, needed) in Limit::ALL.into_iter().zip([5, 3, 3, 8, 10, 5]) {
        let fixture = Fixture::new();
        let tight = Limits::default().with(limit, needed - 1);
        let writing = refusal(&fixture, &tar, tight);
        let id = fixture
            .import(&tar, tight.with(limit, needed))
            .unwrap()
            .snapshot
            .id;
        let manifest = fixture
            .runtime
            .block_on(fixture.store.manifest(id))
            .unwrap();
        let reading = Snapshot::open(&manifest, fixture.store.clone(), tight)
            .err()
            .unwrap();

        let mut understated = Manifest::decode(&manifest, &Limits::default()).unwrap();
        understated.shape = Default::default();
        let snapshot = Snapshot::open(&understated.encode(), fixture.store.clone(), tight).unwrap();
        let walking = fixture.runtime.block_on(snapshot.verify()).unwrap_err();
        for error in [writing, reading, walking] {
            assert!(error.to_string().contains(limit.key()), "{error}");
            assert!(
                matches!(error, Error::Limit(e) if (e.value, e.observed) == (needed - 1, needed))
            );
        }
    }
}

#[test]
fn a_file_too_large_is_refused_at_its_header() {
    let huge = EntryKind::File {
        size: 65 << 30,
        regions: std::iter::once(0..65 << 30).collect(),
    };
    let error = refusal(
        &Fixture::new(),
        &tar_of([special("f", huge)]),
        Limits::default(),
    );
    assert!(matches!(
        error,
        Error::Limit(LimitExceeded {
            limit: Limit::FileBytes,
            ..
        })
    ));
}

#[test]
fn hard_links_cannot_grow_memory_without_bound() {
    let links =
        (0..2000).map(|number| special(&number.to_string(), EntryKind::HardLink(b"f".into())));
    let tar = tar_of([file("f", b"")].into_iter().chain(links));
    let error = refusal(
        &Fixture::new(),
        &tar,
        Limits::default().with(Limit::MetadataBytes, 100_000),
    );
    assert!(matches!(
        error,
        Error::Limit(LimitExceeded {
            limit: Limit::MetadataBytes,
            ..
        })
    ));
}

#[test]
fn a_refused_write_removes_the_packs_before_it() {
    let fixture = Fixture::new();
    let tar = tar_of([file("f", &Seeded::new(0).bytes(20 << 20))]);
    let mut total = 0;
    let mut check = |bytes| {
        total += bytes;
        if total > 17 << 20 {
            Err("over quota".into())
        } else {
            Ok(())
        }
    };
    let error = import(
        &tar[..],
        fixture.upload(&fixture.store, &mut check),
        Limits::default(),
    )
    .unwrap_err();
    assert!(matches!(error, Error::Store(FormatError::Refused(_))));
    assert_eq!(fixture.stored_bytes(), 0);
}

#[test]
fn an_export_never_passes_its_quota() {
    let fixture = Fixture::new();
    let snapshot = fixture.snapshot(&tar_of([file("f", &[1; 300_000])]));
    let run = |quota| {
        let mut tar = Vec::new();
        (
            export(&snapshot, fixture.runtime.handle(), &mut tar, quota),
            tar.len() as u64,
        )
    };
    let whole = run(u64::MAX).1;
    assert!(run(whole).0.is_ok());
    assert!(
        matches!(run(whole - 1), (Err(Error::ExportQuota { observed, .. }), written) if written < whole && observed == whole)
    );
    assert!(matches!(run(299_999), (Err(Error::ExportQuota { .. }), 0)));
}
