//! What goes in comes out, and a tar gives the tree that GNU tar extracts from it.

use std::{fs, os::unix::net::UnixListener};

use super::{model::Model, *};

fn extract(fixture: &Fixture, tar: &[u8]) -> Model {
    let scratch = fixture.scratch.path();
    fs::write(scratch.join("x.tar"), tar).unwrap();
    shell(
        scratch,
        "rm -rf x; mkdir x; tar -xpf x.tar -C x --xattrs --numeric-owner --delay-directory-restore",
    );
    model::of_directory(&scratch.join("x"))
}

fn imported(fixture: &Fixture, source: &[u8]) -> Model {
    let (mut tar, mut progress) = (Vec::new(), 0);
    stream_tar(source, &mut tar, |bytes| progress += bytes).unwrap();
    assert_eq!(progress, source.len() as u64);
    fixture
        .runtime
        .block_on(model::of_snapshot(&fixture.snapshot(&tar)))
}

fn exported(fixture: &Fixture, snapshot: &Snapshot<TenantStore>) -> Vec<u8> {
    let mut tar = Vec::new();
    let written = export(snapshot, fixture.runtime.handle(), &mut tar, u64::MAX).unwrap();
    assert_eq!(written, tar.len() as u64);
    tar
}

#[test]
fn a_directory_survives_import_copy_and_export() {
    for seed in 0..4 {
        let fixture = Fixture::new();
        let root = fixture.scratch.path().join("tree");
        model::generate(&root, seed);
        let expected = model::of_directory(&root);
        let mut tar = Vec::new();
        stream_directory(&root, &mut tar, drop).unwrap();
        let snapshot = fixture.snapshot(&tar);
        model::assert_same(
            &fixture.runtime.block_on(model::of_snapshot(&snapshot)),
            &expected,
            "import",
        );

        let other = fixture.tenants.tenant(&"t2".parse().unwrap());
        assert!(
            fixture
                .runtime
                .block_on(other.manifest(snapshot.id()))
                .is_err()
        );
        let copied = copy(&snapshot, fixture.upload(&other, &mut |_| Ok(()))).unwrap();
        assert_eq!(
            fixture.runtime.block_on(other.stored_bytes()).unwrap(),
            copied.stored_bytes
        );
        fs::remove_dir_all(fixture.scratch.path().join("store/tenants/t")).unwrap();
        let tar = exported(&fixture, &fixture.open(&other, copied.id));
        model::assert_same(&extract(&fixture, &tar), &expected, "export");
    }
}

#[test]
fn tars_of_gnu_tar_and_python_give_what_tar_extracts() {
    let fixture = Fixture::new();
    model::generate(&fixture.scratch.path().join("tree"), 10);
    let python = |format| {
        format!(
            "python3 -c 'import sys, tarfile
with tarfile.open(fileobj=sys.stdout.buffer, mode=\"w|\", format=tarfile.{format}) as t: t.add(\".\")'"
        )
    };
    for script in [
        "tar -c --format=gnu --sparse .",
        "tar -c --format=oldgnu --label=volume . | gzip -1",
        "tar -c --format=pax --xattrs --sparse --sparse-version=0.0 .",
        "tar -c --format=pax --sparse --sparse-version=0.1 .",
        "tar -c --format=pax --xattrs --sparse .",
        "find . -depth -print0 | tar -c --format=pax --null --no-recursion -T -",
        &python("PAX_FORMAT"),
        &python("GNU_FORMAT"),
    ] {
        let tar = shell(&fixture.scratch.path().join("tree"), script);
        let expected = extract(&fixture, &tar);
        model::assert_same(&imported(&fixture, &tar), &expected, script);
    }
}

#[test]
fn a_zstd_git_archive_gives_what_tar_extracts() {
    let fixture = Fixture::new();
    let script = "export GIT_CONFIG_GLOBAL=/dev/null; git init -q repo; cd repo
        long=$(printf %080d 0); mkdir -p $long/$long/$long/$long; seq 9999 >$long/$long/$long/$long/f
        echo a >$long/$long/run; chmod +x $long/$long/run; ln -s $long/$long/run link; git add .
        git -c user.name=test -c user.email=test@example.com commit -qm tree; git archive HEAD";
    let tar = shell(fixture.scratch.path(), script);
    let mut found = imported(&fixture, &zstd::bulk::compress(&tar, 1).unwrap());
    let mut expected = extract(&fixture, &tar);
    // The archive has no entry for the root.
    found.pop_first();
    expected.pop_first();
    model::assert_same(&found, &expected, "git archive");
}

#[test]
fn later_entries_win_and_missing_parents_are_made() {
    let fixture = Fixture::new();
    let script = "umask 022; mkdir tree; cd tree; add() { tar -rf ../a.tar --no-recursion \"$@\"; }
        mkdir -p a/b was_dir; echo old >a/b/f; ln a/b/f link; echo x >was_file; ln -s a was_link
        add . a/b/f link was_dir was_file was_link
        rm -r a/b/f was_*; echo new >a/b/f; echo y >was_dir; mkdir was_file was_link; touch was_link/f
        chmod 700 a; add a/b/f was_dir was_file was_link was_link/f a; cat ../a.tar";
    let tar = shell(fixture.scratch.path(), script);
    let (mut found, mut expected) = (imported(&fixture, &tar), extract(&fixture, &tar));
    let implied = Path::new("a/b");
    assert_eq!(found.remove(implied).unwrap().mtime, (0, 0));
    expected.remove(implied);
    model::assert_same(&found, &expected, "duplicates");
}

#[test]
fn holes_cost_nothing_and_stay_holes() {
    let fixture = Fixture::new();
    shell(
        fixture.scratch.path(),
        "mkdir tree; truncate -s 20G tree/f; echo end >>tree/f; truncate -s 40G tree/f",
    );
    let mut tar = Vec::new();
    stream_directory(&fixture.scratch.path().join("tree"), &mut tar, drop).unwrap();
    let snapshot = fixture.snapshot(&tar);
    let node = fixture
        .runtime
        .block_on(snapshot.find(b"f"))
        .unwrap()
        .unwrap();
    assert!(node.size == 40 << 30 && node.data_bytes <= 2 << 20);
    let read = |offset| {
        fixture
            .runtime
            .block_on(snapshot.read(&node, offset, 7))
            .unwrap()
    };
    assert_eq!(read((20 << 30) - 2), "\0\0end\n\0");
    assert_eq!(read(node.size - 1), "\0");
    assert_eq!(read(u64::MAX), "");
    assert_eq!(exported(&fixture, &snapshot), tar);
}

#[test]
fn what_is_dropped_is_reported() {
    let fixture = Fixture::new();
    let mut marked = file("f", b"");
    marked.0.xattrs.extend([
        (b"trusted.overlay.opaque".into(), b"y".into()),
        (b"user.kept".into(), b"y".into()),
    ]);
    let tar = tar_of([
        marked,
        special("null", EntryKind::Device),
        special("again", EntryKind::HardLink(b"null".into())),
    ]);
    let Imported { snapshot, dropped } = fixture.import(&tar, Limits::default()).unwrap();
    assert_eq!(dropped[&Dropped::Device].paths, ["null", "again"]);
    assert_eq!(dropped[&Dropped::TrustedXattr].count, 1);
    let snapshot = fixture.open(&fixture.store, snapshot.id);
    assert_eq!(
        fixture
            .runtime
            .block_on(model::of_snapshot(&snapshot))
            .len(),
        2
    );
    assert_eq!(
        fixture
            .runtime
            .block_on(snapshot.xattr(NodeId(2), b"user.kept"))
            .unwrap()
            .unwrap(),
        "y"
    );
    assert_eq!(
        fixture
            .runtime
            .block_on(snapshot.xattr(NodeId(2), b"user."))
            .unwrap(),
        None
    );

    let (root, mut tar) = (TempDir::new().unwrap(), Vec::new());
    UnixListener::bind(root.path().join("socket")).unwrap();
    stream_directory(root.path(), &mut tar, drop).unwrap();
    assert_eq!(
        fixture.import(&tar, Limits::default()).unwrap().dropped[&Dropped::Socket].paths,
        ["socket"]
    );
}

#[test]
fn a_name_moves_only_when_asked_to() {
    let fixture = Fixture::new();
    let mut ids = [0, 1].map(|_| fixture.snapshot(&tar_of([])).id());
    let name: crate::store::Name = "base".parse().unwrap();
    assert_eq!(
        fixture.runtime.block_on(fixture.store.names()).unwrap(),
        std::slice::from_ref(&name)
    );
    let named = fixture.runtime.block_on(fixture.store.named(&name));
    assert_eq!(named.unwrap(), Some(ids[1]));
    assert_eq!(
        fixture
            .runtime
            .block_on(fixture.store.resolve(&ids[0].to_string()))
            .unwrap(),
        ids[0]
    );
    ids.sort();
    assert_eq!(
        fixture.runtime.block_on(fixture.store.snapshots()).unwrap(),
        ids
    );
    let mut check = |_| Ok(());
    let refused = Upload::begin(
        &fixture.store,
        fixture.runtime.handle(),
        name,
        IfTaken::Refuse,
        &mut check,
    );
    assert!(matches!(refused, Err(FormatError::NameTaken(_))));
}
