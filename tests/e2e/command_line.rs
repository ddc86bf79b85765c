//! What `awc` prints for people, and the spellings that it accepts from them.

mod host {
    use crate::support::{column, items, mentions};
    use crate::workspaces::rig::{ALICE, BOB, ROOT, Rig, error_of, path, read, text};
    use awc_tests::{Daemon, Fs, MIB, Sandbox, Volume, eventually, run};
    use std::fs::{self, File};
    use std::os::unix::net::UnixListener;

    #[track_caller]
    fn assert_in_order(printed: &str, phrases: &[&str]) {
        // A phrase may be wrapped over two lines.
        let words = Vec::from_iter(printed.split_whitespace()).join(" ");
        let places = Vec::from_iter(phrases.iter().map(|phrase| words.find(phrase)));
        assert!(places[0].is_some() && places.is_sorted(), "{printed}");
    }

    /// Fails unless each of at least two rows has a cell that starts directly beneath `heading`.
    #[track_caller]
    fn assert_aligned(table: &str, heading: &str) {
        let start = table.find(heading).unwrap();
        let is_aligned = |row: &str| row[..start].ends_with("  ") && !row[start..].starts_with(' ');
        assert!(table.lines().count() > 2, "{table}");
        assert!(table.lines().all(is_aligned), "{table}");
    }

    #[test]
    fn help_groups_the_commands_by_job_and_gives_examples() {
        let Some(sandbox) = Sandbox::new() else {
            return;
        };
        let help = |args: &[&str]| run(sandbox.program("awc").args(args));
        let phrases = [
            "filling or slowing a disk: status",
            "explain Show",
            "Work in workspaces",
            "Manage snapshots",
            "Options:",
            "Examples: awc status",
        ];
        assert_in_order(&help(&["--help"]), &phrases);
        assert_in_order(&help(&["-h"]), &["Commands: status", "explain Show"]);
        assert_in_order(&help(&["mount", "--help"]), &["Examples: awc mount base"]);
    }

    #[test]
    fn status_and_explain_say_what_is_wrong_before_the_label() {
        let Some(sandbox) = Sandbox::new() else {
            return;
        };
        let volume = Volume::builder(Fs::Ext4, 64 * MIB)
            .mkfs_options(&["-N256"])
            .mount(&sandbox);
        let builder = Daemon::builder().watch(&[&volume]).ignore_stall();
        let daemon = builder.start(&sandbox);
        let check = |problem, label, meaning| {
            eventually("the incident has reached the level", || {
                daemon.awc(&["explain"])["incidents"][0]["worst"] == label
            });
            for command in ["status", "explain"] {
                let printed = run(&mut daemon.client(&[command]));
                assert_in_order(&printed, &[problem, label, meaning]);
            }
        };

        // The filler gets its inode while there are some.
        volume.fill_to(32 * MIB);
        (0..).find(|name: &u32| File::create(volume.path().join(name.to_string())).is_err());
        eventually("the daemon has read it", || {
            daemon.volume(volume.name())["free_inodes"] == 0
        });
        check("no inodes left", "NEW_MOUNTS_DISABLED", "attention now");

        volume.fill_to(MIB / 2);
        check("almost full", "EMERGENCY", "writes are failing");
    }

    #[test]
    fn tables_stay_aligned_with_the_longest_names_and_wide_characters() {
        let Some(sandbox) = Sandbox::new() else {
            return;
        };
        let (tenant, long) = ("t".repeat(64), "n".repeat(128));
        let daemon = Daemon::builder()
            .watch(&[])
            .ignore_stall()
            .tenant(&tenant, &sandbox.cgroup("long"))
            .config(&format!("uids = [{ALICE}]"))
            .start(&sandbox);
        let print = |args: &[&str]| run(daemon.client(&["--tenant", &tenant]).args(args));
        let tree = sandbox.new_dir("tree");
        fs::write(tree.join("构建"), "wide").unwrap();
        for name in ["a", &long] {
            print(&["import", text(&tree), "--name", name]);
            print(&["mount", name, "--name", name]);
            print(&["cache", "pin", name]);
        }
        print(&["cache", "pin", "a", "构建"]);
        print(&["run", "a", "--", "touch", "new"]);
        print(&["checkpoint", "a"]);

        assert_aligned(&print(&["ls", "--workspaces"]), "PATH");
        assert_aligned(&print(&["ls", "--snapshots"]), "CREATED");
        assert_aligned(&print(&["log", "a"]), "CREATED");
        assert_aligned(&print(&["lease"]), "HEAD");
        // Each of the two characters takes two cells. Both tables end in a right-aligned column.
        let cache = print(&["cache"]).replace("构建", "wide");
        let tables = Vec::from_iter(cache.split("\n\n").skip(1));
        assert_eq!(tables.len(), 2, "{cache}");
        for table in tables {
            let width = table.find('\n').unwrap();
            assert!(table.lines().all(|row| row.len() == width), "{cache}");
        }
    }

    #[test]
    fn tenant_show_takes_a_name() {
        let Some(sandbox) = Sandbox::new() else {
            return;
        };
        let rig = Rig::new(&sandbox);
        rig.mount(ALICE, "job");
        rig.mount(BOB, "job");
        eventually("both are listed", || {
            items(&rig.awc(ROOT, &["tenant", "show"])["tenants"]).len() == 2
        });
        for (uid, which) in [(ROOT, "bob"), (ROOT, "--tenant=bob"), (BOB, "bob")] {
            let shown = rig.awc(uid, &["tenant", "show", which]);
            assert_eq!(column(items(&shown["tenants"]), "name"), ["bob"]);
        }
        let refused = rig
            .command(ALICE, &["--json", "tenant", "show", "bob"])
            .output();
        assert_eq!(error_of(&refused.unwrap())["code"], "PERMISSION_DENIED");
        let unknown = run(&mut rig.command(ROOT, &["tenant", "show", "carol"]));
        assert!(unknown.starts_with("No tenant named carol"), "{unknown}");
    }

    #[test]
    fn the_short_id_that_ls_prints_is_accepted_wherever_an_id_is() {
        let Some(sandbox) = Sandbox::new() else {
            return;
        };
        let rig = Rig::new(&sandbox);
        let awc = |args: &[&str]| rig.awc(ROOT, &[&["--tenant=alice"], args].concat());
        rig.mount(ALICE, "job");
        rig.sh(ALICE, "job", "echo more >new");
        let id = rig.list(ALICE)[0]["snapshot"].take();
        let listed = run(&mut rig.command(ALICE, &["ls", "--workspaces"]));
        let short = listed.split_whitespace().nth_back(1).unwrap();
        assert_eq!(short, &id.as_str().unwrap()[..12], "{listed}");

        for command in [&["verify"][..], &["prefetch"], &["cache", "pin"]] {
            assert_eq!(awc(&[command, &[short]].concat())["snapshot"], id);
        }
        awc(&["cache", "unpin", short]);
        assert_eq!(awc(&["log", short])["snapshots"][0]["snapshot"], id);
        assert!(mentions(&awc(&["diff", short, "job"]), "new"));
        assert!(items(&awc(&["diff", "base", short])["changes"]).is_empty());
        assert_eq!(awc(&["mount", short, "--name=fork"])["snapshot"], id);

        let tar = sandbox.path().join("out.tar");
        let export = |args: &[&str]| {
            awc(&[&["export", "-o", text(&tar)], args].concat());
            fs::read(&tar).unwrap()
        };
        assert!(export(&[short]) == export(&["base"]));
        assert!(export(&[short, "--snapshot"]) == export(&["base"]));
        export(&["job", "--changes"]);
        awc(&["import", text(&tar), "--name=merged", "--onto", short]);
        let merged = path(&rig.awc(ALICE, &["mount", "merged", "--name=merged"]));
        assert_eq!(read(merged.join("notes")), "base");

        let unnamed = [
            "--tenant=alice",
            "snapshot",
            "copy",
            short,
            "--to-tenant=bob",
        ];
        rig.refused(ROOT, &unnamed, 65, "needs a name");
        awc(&["snapshot", "copy", short, "--to-tenant=bob", "--name=gift"]);
        rig.awc(BOB, &["verify", "gift"]);
        awc(&["snapshot", "rm", short]);
        let left = awc(&["ls", "--snapshots"]);
        assert!(!mentions(&left, "base"), "{left}");
    }

    #[test]
    fn cache_gives_up_on_a_daemon_that_never_answers() {
        let Some(sandbox) = Sandbox::new() else {
            return;
        };
        let socket = sandbox.path().join("silent.sock");
        let _silent = UnixListener::bind(&socket).unwrap();
        let mut awc = sandbox.program("awc");
        let output = awc
            .args(["--json", "cache", "--socket"])
            .arg(socket)
            .output();
        assert_eq!(error_of(&output.unwrap())["code"], "DEADLINE_EXCEEDED");
    }
}
