//! Applies the same random operations to a workspace and to a plain directory, and tests that every
//! checkpoint and export equals that directory.

use super::Random;
use crate::workspaces::checkpoints::{on_disk, tree};
use crate::workspaces::rig::{ROOT, Rig, path, text};
use awc_tests::{MIB, Sandbox, run, tool};
use rustix::fs::{CWD, FallocateFlags, FileType, Mode, XattrFlags};
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

type Operation = Box<dyn Fn(&Path) -> io::Result<()>>;

/// There are few names, so that they collide and later operations undo earlier ones.
const NAMES: [&str; 5] = ["a", "b", "c", "a.b", "d"];

fn choose(random: &mut Random, plain: &Path) -> Operation {
    let all = tree::paths(plain);
    let of = |is_wanted: fn(&fs::Metadata) -> bool| {
        let wanted = all
            .iter()
            .filter(|path| is_wanted(&plain.join(path).symlink_metadata().unwrap()));
        Vec::from_iter(wanted.cloned().chain([PathBuf::from("absent")]))
    };
    let (file, linked) = (
        random.pick(&of(|it| it.is_file())),
        random.pick(&of(|it| !it.is_dir() && it.nlink() > 1)),
    );
    let (leaf, either) = (
        random.pick(&of(|it| !it.is_dir())),
        random.pick(&of(|it| it.is_dir() || it.is_file())),
    );
    let directories = of(|it| it.is_dir());
    let (new, directory) = (
        random.pick(&directories).join(random.pick(&NAMES)),
        random.pick(&directories[1..]),
    );
    let (number, length) = (random.below(400_000), random.pick(&[0, 9, 5000, 200_000]));
    let bytes = random.bytes(length);
    let writable = |path: PathBuf| File::options().write(true).open(path);
    let xattr = format!("user.{}", number % 2);
    match random.below(20) {
        0..=2 => Box::new(move |root| File::create_new(root.join(&new))?.write_all_at(&bytes, 0)),
        3..=5 => Box::new(move |root| fs::create_dir(root.join(&new))),
        6 => Box::new(move |root| writable(root.join(&file))?.write_all_at(&bytes, number)),
        7 => Box::new(move |root| writable(root.join(&file))?.set_len(number)),
        8 => Box::new(move |root| {
            let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            Ok(rustix::fs::fallocate(
                writable(root.join(&file))?,
                punch,
                number / 4,
                70_000,
            )?)
        }),
        9 | 10 => Box::new(move |root| fs::rename(root.join(&directory), root.join(&new))),
        11 => Box::new(move |root| fs::rename(root.join(&leaf), root.join(&new))),
        12 | 13 => Box::new(move |root| fs::hard_link(root.join(&leaf), root.join(&new))),
        14 => Box::new(move |root| {
            fs::remove_file(root.join(if number % 2 == 0 { &leaf } else { &linked }))
        }),
        15 if number % 2 == 0 => Box::new(move |root| {
            fs::remove_dir_all(root.join(&directory))?;
            if number % 4 == 0 {
                fs::create_dir(root.join(&directory))?;
            }
            Ok(())
        }),
        15 => Box::new(move |root| {
            writable(root.join(&file))?
                .set_modified(SystemTime::UNIX_EPOCH + Duration::from_micros(number))
        }),
        16 => Box::new(move |root| {
            fs::set_permissions(
                root.join(&either),
                Permissions::from_mode(u32::try_from(number % 0o1000).unwrap()),
            )
        }),
        17 if number % 3 == 0 => {
            Box::new(move |root| Ok(rustix::fs::removexattr(root.join(&either), &xattr)?))
        }
        17 => Box::new(move |root| {
            Ok(rustix::fs::setxattr(
                root.join(&either),
                &xattr,
                &number.to_le_bytes(),
                XattrFlags::empty(),
            )?)
        }),
        18 => Box::new(move |root| symlink(format!("/nowhere/{number}"), root.join(&new))),
        _ => Box::new(move |root| {
            Ok(rustix::fs::mknodat(
                CWD,
                root.join(&new),
                FileType::Fifo,
                Mode::RUSR,
                0,
            )?)
        }),
    }
}

#[test]
fn every_checkpoint_and_export_equals_a_plain_directory() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let (_volume, builder) = on_disk(&sandbox);
    let rig = Rig::start(&sandbox, builder, "");
    let awc = |args: &[&str]| rig.awc(ROOT, args);
    let seeds = std::env::var("AWC_TEST_SEEDS").map_or(2, |count| count.parse().unwrap());
    for seed in 0..seeds {
        let (mut random, plain) = (Random(seed), sandbox.new_dir("plain"));
        while tree::paths(&plain).len() < 50 {
            drop(choose(&mut random, &plain)(&plain));
        }
        let mut name = format!("w{seed}");
        awc(&["import", text(&plain), "--name", &name]);
        let mut live = path(&awc(&["mount", &name, "--name", &name]));
        for round in 0..9 {
            let at = format!("seed {seed}, round {round}");
            for _ in 0..=random.below(40) {
                let operation = choose(&mut random, &plain);
                let [got, due] =
                    [&live, &plain].map(|root| operation(root).map_err(|error| error.kind()));
                assert_eq!(got, due, "{at}");
            }
            let (due, seen) = (tree::describe(&plain, false), tree::describe(&live, true));

            let (tar, unpacked) = (sandbox.path().join("tar"), sandbox.new_dir("unpacked"));
            awc(&["export", &name, "-o", text(&tar)]);
            run(tool("tar").args(["-xp", "--xattrs", "-f", text(&tar), "-C", text(&unpacked)]));
            assert_eq!(tree::describe(&unpacked, false), due, "{at}");
            fs::remove_dir_all(unpacked).unwrap();

            let (base, applied) = (rig.wait_for(&name, |_| true)["snapshot"].take(), "applied");
            awc(&["export", &name, "--changes", "-o", text(&tar)]);
            let onto = format!("--onto={}", base.as_str().unwrap());
            awc(&["import", text(&tar), &onto, "--name", applied, "--replace"]);
            awc(&["verify", applied]);
            let restored = path(&awc(&["mount", applied, "--name", applied]));
            assert_eq!(tree::describe(&restored, true), seen, "{at}");

            let saved = awc(&["checkpoint", &name]);
            let (id, fork_name) = (
                saved["snapshot"].as_str().unwrap(),
                format!("w{seed}-{round}"),
            );
            assert!(
                !rig.has_unsaved(&name) && saved["point_in_time"] == true,
                "{at}"
            );
            awc(&["verify", id]);
            awc(&["rm", applied]);
            let fork = path(&awc(&["mount", id, "--name", &fork_name]));
            assert_eq!(tree::describe(&fork, false), due, "{at}");
            assert_eq!(tree::describe(&fork, true), seen, "{at}");
            for directory in due.keys().skip(1).filter(|path| plain.join(path).is_dir()) {
                let [got, due] =
                    [&fork, &plain].map(|root| root.join(directory).metadata().unwrap().nlink());
                assert_eq!(got, due, "{at}: {directory:?}");
            }
            // Every third round, continue in the fork, so that the upper's files become files of a
            // lower.
            if round % 3 == 2 {
                awc(&["rm", &name]);
                (name, live) = (fork_name, fork);
            } else {
                awc(&["rm", &fork_name]);
            }
        }
        let sparse = File::create(live.join("sparse")).unwrap();
        sparse.write_all_at(b"end", 4096 * MIB).unwrap();
        let saved = awc(&["checkpoint", &name]);
        let fork = path(&awc(&[
            "mount",
            saved["snapshot"].as_str().unwrap(),
            "--name",
            &format!("s{seed}"),
        ]));
        let status = fork.join("sparse").metadata().unwrap();
        assert_eq!((status.len(), status.blocks()), (4096 * MIB + 3, 1));
    }
}
