//! Compiles the probes with stable Rust. The compiler, the linker and the dependencies are pinned,
//! and the object holds no timestamp and no path of this machine, so every checkout builds the same
//! bytes from the same sources.

use crate::host::{self, Run};
use crate::stamp::{self, OBJECT};
use anyhow::{Context, Result, ensure};
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

/// The release of Rust that builds the object. Any other release gives other bytes.
const RUST_RELEASE: &str = "1.95.0";
const LINKER_VERSION: &str = "0.13.0";
/// Where a toolchain keeps the sources of `core`.
const RUST_SRC_DIR: &str = "lib/rustlib/src/rust/library";

/// Rebuilds the object, and replaces the checkout's object and stamp.
pub(crate) fn build() -> Result<()> {
    let object = fs::read(compile()?)?;
    fs::write(host::workspace().join(OBJECT), &object)
        .with_context(|| format!("writing {OBJECT}"))?;
    stamp::write(host::workspace())?;
    eprintln!("Wrote {OBJECT} ({} bytes)", object.len());
    Ok(())
}

/// Rebuilds the object and compares it with the checkout's, which stays as it is.
pub(crate) fn check() -> Result<()> {
    let rebuilt = compile()?;
    let committed =
        fs::read(host::workspace().join(OBJECT)).with_context(|| format!("reading {OBJECT}"))?;
    ensure!(
        fs::read(&rebuilt)? == committed,
        "{OBJECT} differs from the object that awc-ebpf and awc-common build, which is in {}.\n\
         Run `cargo xtask build-ebpf`, and commit the new object with its stamp. Even a changed \
         comment can change the object, because the object records line numbers.",
        rebuilt.display()
    );
    eprintln!("{OBJECT} is identical to the object that its sources build");
    Ok(())
}

/// Builds the object in the target directory, and returns its path.
fn compile() -> Result<PathBuf> {
    let rustc = Rustc::find()?;
    ensure!(
        rustc.release == RUST_RELEASE,
        "the eBPF object is built with Rust {RUST_RELEASE}, so that anyone can reproduce it, but \
         this is Rust {}. Run `rustup toolchain install {RUST_RELEASE}`, and then \
         `cargo +{RUST_RELEASE} xtask` with the same arguments.",
        rustc.release
    );
    install_linker(&rustc)?;
    let linked = host::built(&mut cargo_for_bpf("build", &rustc)?, "awc")?;
    let object = linked.with_extension("bpf.o");
    // The linker has made the BTF from the DWARF, which is of no further use.
    host::command(rustc.tool("rust-objcopy"))
        .env("LD_LIBRARY_PATH", rustc.sysroot.join("lib"))
        .arg("--strip-debug")
        .args([&linked, &object])
        .run()?;
    Ok(object)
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
    let library = rust_src(rustc)?;
    let mut flags = [
        // The probes read tracepoint arguments, which are laid out alike on every architecture.
        "--cfg=bpf_target_arch=\"x86_64\"",
        "-Ctarget-cpu=v3",
        "-Cdebuginfo=2",
        "-Clink-arg=--btf",
    ]
    .map(str::to_owned)
    .to_vec();
    // rustc applies the last prefix that matches, and the later ones may lie inside the checkout.
    let mut prefixes = vec![(host::workspace().to_owned(), "awc")];
    prefixes.extend(registries()?.into_iter().map(|dir| (dir, "crates")));
    prefixes.push((library.clone(), "library"));
    for (dir, name) in prefixes {
        flags.push(format!("--remap-path-prefix={}={name}", dir.display()));
    }

    let mut cargo = host::cargo(&[subcommand, "--release", "--locked", "-Zbuild-std=core"]);
    cargo
        .args(["--target", "bpfel-unknown-none", "--target-dir"])
        .arg(host::workspace().join("target/ebpf"))
        .current_dir(crate_dir())
        .env("CARGO_INCREMENTAL", "0")
        // The BPF target has no prebuilt `core`, and building one is an unstable feature.
        .env("RUSTC_BOOTSTRAP", "1")
        .env("__CARGO_TESTS_ONLY_SRC_ROOT", library)
        .env(
            "RUSTC_WRAPPER",
            host::workspace().join("xtask/rustc-wrapper"),
        )
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"));
    // The caller's overrides of the release profile would change the object.
    for (name, _) in std::env::vars_os() {
        if name.to_string_lossy().starts_with("CARGO_PROFILE_RELEASE_") {
            cargo.env_remove(name);
        }
    }
    Ok(cargo)
}

/// The directories that hold the probes' dependencies. Their names include the registry's host,
/// which must not get into the object.
fn registries() -> Result<Vec<PathBuf>> {
    let metadata = host::cargo(&["metadata", "--locked", "--format-version=1"])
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

/// Finds or installs the sources of `core`: rustup's, or else conda-forge's for the same release.
fn rust_src(rustc: &Rustc) -> Result<PathBuf> {
    let own = rustc.sysroot.join(RUST_SRC_DIR);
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
                .context("the probes need the sources of Rust's `core`; install rust-src")?;
        }
    }
    Ok(if own.exists() {
        own
    } else {
        prefix.join(RUST_SRC_DIR)
    })
}

/// Builds bpf-linker against rustc's own LLVM, the only one sure to read rustc's bitcode.
fn install_linker(rustc: &Rustc) -> Result<()> {
    let prefix = host::cache().join("llvm");
    let lib = prefix.join("lib");
    let llvm = rustc.llvm_library()?;
    let name = llvm.file_name().context("LLVM has no file name")?;
    let linker = host::cache().join("bin/bpf-linker");
    let version = host::command(&linker).arg("--version").read();
    if lib.join(name).exists() && version.is_ok_and(|line| line.ends_with(LINKER_VERSION)) {
        return Ok(());
    }
    // Whatever the cache holds is another version, or was built for another toolchain.
    if linker.exists() {
        fs::remove_file(linker)?;
    }
    if lib.exists() {
        fs::remove_dir_all(&lib)?;
    }
    fs::create_dir_all(&lib)?;
    symlink(&llvm, lib.join("libLLVM.so"))?;
    symlink(&llvm, lib.join(name))?;
    host::cargo(&["install", "bpf-linker", "--version", LINKER_VERSION])
        .args(["--locked", "--force"])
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
