//! Compiles the probes with stable Rust. The object keeps its BTF and holds no path of this
//! machine, so every checkout builds the same bytes from the same sources and compiler.

use crate::host::{self, Run};
use crate::stamp;
use anyhow::{Context, Result};
use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

const LINKER: &str = "bpf-linker@0.13.0";
const LIBRARY: &str = "lib/rustlib/src/rust/library";

/// Writes the object and its stamp.
pub(crate) fn build() -> Result<()> {
    let rustc = Rustc::find()?;
    install_linker(&rustc)?;
    let linked = host::built(&mut cargo_for_bpf("build", &rustc)?, "awc")?;

    let object = host::workspace().join(stamp::OBJECT);
    fs::create_dir_all(object.parent().context("the object has no directory")?)?;
    // BTF is made from DWARF, which is of no use afterwards.
    host::command(rustc.tool("rust-objcopy"))
        .arg("--strip-debug")
        .args([&linked, &object])
        .run()?;
    fs::set_permissions(&object, fs::Permissions::from_mode(0o644))?;
    stamp::write(host::workspace())?;
    let bytes = fs::metadata(object)?.len();
    eprintln!("Wrote {} ({bytes} bytes)", stamp::OBJECT);
    Ok(())
}

/// Runs rustfmt and clippy on the probes.
pub(crate) fn lint() -> Result<()> {
    host::cargo(&["fmt", "--check"])
        .current_dir(crate_dir())
        .run()?;
    cargo_for_bpf("clippy", &Rustc::find()?)?
        .args(["--", "-D", "warnings"])
        .run()
}

fn crate_dir() -> PathBuf {
    host::workspace().join("awc-ebpf")
}

fn cargo_for_bpf(subcommand: &str, rustc: &Rustc) -> Result<Command> {
    let library = library_sources(rustc)?;
    let mut flags = [
        // The probes read tracepoint arguments, which are laid out alike on every architecture.
        "--cfg=bpf_target_arch=\"x86_64\"",
        "-Ctarget-cpu=v3",
        "-Cdebuginfo=2",
        "-Clink-arg=--btf",
    ]
    .map(str::to_owned)
    .to_vec();
    // The last prefix that matches wins, and the others may lie inside the checkout.
    let mut prefixes = vec![(host::workspace().to_owned(), "awc")];
    prefixes.extend(registries()?.into_iter().map(|dir| (dir, "crates")));
    prefixes.push((library.clone(), "library"));
    for (dir, name) in prefixes {
        flags.push(format!("--remap-path-prefix={}={name}", dir.display()));
    }

    let mut cargo = host::cargo(&[subcommand, "--release", "-Zbuild-std=core"]);
    cargo
        .args(["--target", "bpfel-unknown-none", "--target-dir"])
        .arg(host::workspace().join("target/ebpf"))
        .current_dir(crate_dir())
        // The BPF target has no prebuilt `core`, and building one is an unstable feature.
        .env("RUSTC_BOOTSTRAP", "1")
        .env("__CARGO_TESTS_ONLY_SRC_ROOT", library)
        .env(
            "RUSTC_WRAPPER",
            host::workspace().join("xtask/rustc-wrapper"),
        )
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"));
    Ok(cargo)
}

/// The directories that hold the probes' dependencies. Their names include the registry's host.
fn registries() -> Result<Vec<PathBuf>> {
    let metadata = host::cargo(&["metadata", "--format-version=1"])
        .current_dir(crate_dir())
        .read()?;
    let metadata: serde_json::Value = serde_json::from_str(&metadata)?;
    let mut dirs: Vec<_> = (metadata["packages"].as_array().into_iter().flatten())
        .filter(|package| package["source"].is_string())
        .filter_map(|package| {
            Path::new(package["manifest_path"].as_str()?)
                .ancestors()
                .nth(2)
        })
        .map(Path::to_owned)
        .collect();
    dirs.dedup();
    Ok(dirs)
}

/// The sources of `core`: the toolchain's own, or else conda-forge's for the same release.
fn library_sources(rustc: &Rustc) -> Result<PathBuf> {
    let own = rustc.sysroot.join(LIBRARY);
    let prefix = host::cache().join("rustsrc");
    let is_cached = fs::read_dir(prefix.join("conda-meta")).is_ok_and(|records| {
        let record = format!("rust-src-{}-", rustc.release);
        (records.flatten()).any(|file| file.file_name().to_string_lossy().starts_with(&record))
    });
    if !own.exists() && !is_cached {
        let mut rustup = host::command("rustup");
        if let Err(error) = rustup.args(["component", "add", "rust-src"]).run() {
            eprintln!("{error:#}; trying conda-forge");
            host::command("micromamba")
                .args(["create", "--yes", "--quiet", "-c", "conda-forge", "-p"])
                .arg(&prefix)
                .arg(format!("rust-src={}", rustc.release))
                .run()
                .context("the probes need Rust's library sources: install rust-src")?;
        }
    }
    Ok(if own.exists() {
        own
    } else {
        prefix.join(LIBRARY)
    })
}

/// Builds bpf-linker against rustc's own LLVM, the only one sure to read rustc's bitcode.
fn install_linker(rustc: &Rustc) -> Result<()> {
    let prefix = host::cache().join("llvm");
    let lib = prefix.join("lib");
    let llvm = rustc.llvm_library()?;
    let name = llvm.file_name().context("LLVM has no file name")?;
    if lib.join(name).exists() && host::cache().join("bin/bpf-linker").exists() {
        return Ok(());
    }
    // What is there was built for another toolchain.
    if lib.exists() {
        fs::remove_dir_all(&lib)?;
        fs::remove_file(host::cache().join("bin/bpf-linker")).ok();
    }
    fs::create_dir_all(&lib)?;
    symlink(&llvm, lib.join("libLLVM.so"))?;
    symlink(&llvm, lib.join(name))?;
    host::cargo(&["install", LINKER, "--locked", "--force"])
        .args(["--no-default-features", "--features"])
        .arg(format!("llvm-{}", rustc.llvm_major))
        .arg("--root")
        .arg(host::cache())
        .env("LLVM_PREFIX", prefix)
        .run()
}

struct Rustc {
    sysroot: PathBuf,
    host: String,
    release: String,
    llvm_major: String,
}

impl Rustc {
    fn find() -> Result<Self> {
        let version = host::command("rustc").arg("-vV").read()?;
        let field = |name: &str| {
            (version.lines().find_map(|line| line.strip_prefix(name)))
                .with_context(|| format!("`rustc -vV` prints no {name:?}"))
        };
        Ok(Self {
            sysroot: host::command("rustc").arg("--print=sysroot").read()?.into(),
            host: field("host: ")?.to_owned(),
            release: field("release: ")?.to_owned(),
            llvm_major: (field("LLVM version: ")?.chars())
                .take_while(char::is_ascii_digit)
                .collect(),
        })
    }

    fn tool(&self, name: &str) -> PathBuf {
        self.sysroot
            .join(format!("lib/rustlib/{}/bin/{name}", self.host))
    }

    fn llvm_library(&self) -> Result<PathBuf> {
        let lib = self.sysroot.join("lib");
        (fs::read_dir(&lib)?.flatten())
            .find(|file| {
                file.file_name()
                    .to_string_lossy()
                    .starts_with("libLLVM.so.")
            })
            .map(|file| file.path())
            .context("this toolchain has no libLLVM; building the probes needs one from rustup")
    }
}
