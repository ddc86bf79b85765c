//! The stamp holds hashes of the committed eBPF object and of its sources, so that a stale object
//! is noticed without a BPF toolchain. Only `build-ebpf --check` proves that they match.

use anyhow::{Context, Result};
use std::fs;
use std::path::{Path, PathBuf};

pub(crate) const OBJECT: &str = "awc-user/src/disks/observe/probes/awc.bpf.o";
const STAMP: &str = "awc-user/src/disks/observe/probes/awc.bpf.stamp";
const MANIFESTS: [&str; 3] = [
    "awc-common/Cargo.toml",
    "awc-ebpf/Cargo.lock",
    "awc-ebpf/Cargo.toml",
];
const SOURCE_DIRS: [&str; 2] = ["awc-common/src", "awc-ebpf/src"];

/// Records that the object in the checkout at `root` was built from its present sources.
pub(crate) fn write(root: &Path) -> Result<()> {
    fs::write(root.join(STAMP), compute(root)?).with_context(|| format!("writing {STAMP}"))
}

/// Whether the sources and the object are those that the stamp recorded.
pub(crate) fn is_fresh(root: &Path) -> bool {
    let recorded = fs::read_to_string(root.join(STAMP));
    compute(root).is_ok_and(|now| recorded.is_ok_and(|then| then.lines().eq(now.lines())))
}

fn compute(root: &Path) -> Result<String> {
    let read = |file: &Path| {
        fs::read(root.join(file)).with_context(|| format!("reading {}", file.display()))
    };
    let mut files = MANIFESTS.map(PathBuf::from).to_vec();
    for dir in SOURCE_DIRS {
        find_sources(root, Path::new(dir), &mut files)?;
    }
    files.sort();
    let mut sources = blake3::Hasher::new();
    for file in files {
        // Git may check text out with CRLF.
        let mut text = read(&file)?;
        text.retain(|&byte| byte != b'\r');
        sources.update(format!("{} {}\n", blake3::hash(&text), file.display()).as_bytes());
    }
    let object = blake3::hash(&read(Path::new(OBJECT))?);
    Ok(format!("sources {}\nobject {object}\n", sources.finalize()))
}

fn find_sources(root: &Path, dir: &Path, files: &mut Vec<PathBuf>) -> Result<()> {
    for entry in fs::read_dir(root.join(dir)).with_context(|| format!("{}", dir.display()))? {
        let entry = entry?;
        let path = dir.join(entry.file_name());
        if entry.file_type()?.is_dir() {
            find_sources(root, &path, files)?;
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            files.push(path);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn committed_object_matches_its_sources() {
        assert!(
            is_fresh(crate::host::workspace()),
            "{OBJECT} is stale: run `cargo xtask build-ebpf` and commit the result"
        );
    }

    #[test]
    fn any_changed_input_makes_the_object_stale() {
        let checkout = tempfile::tempdir().unwrap();
        let root = checkout.path();
        let mut files = vec![OBJECT, "awc-common/src/lib.rs", "awc-ebpf/src/block/io.rs"];
        files.extend(MANIFESTS);
        for file in &files {
            fs::create_dir_all(root.join(file).parent().unwrap()).unwrap();
            fs::write(root.join(file), "one\n").unwrap();
        }
        files.push("awc-ebpf/src/added.rs");
        for file in files {
            write(root).unwrap();
            assert!(is_fresh(root));
            fs::write(root.join(file), "two\n").unwrap();
            assert!(!is_fresh(root), "a change to {file} went unnoticed");
        }

        write(root).unwrap();
        fs::write(root.join("awc-common/src/lib.rs"), "two\r\n").unwrap();
        assert!(is_fresh(root), "line endings do not change the object");
    }
}
