//! Debian packages: installed when they are plain tools, and unpacked into the cache when
//! installing them would start a service, change the boot menu or displace another package.

use crate::host::{self, Run};
use anyhow::{Context, Result, ensure};
use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

/// A program or absolute path, and the package that provides it.
pub(crate) type Requirement = (&'static str, &'static str);

/// Installs the packages for whichever of `requirements` are missing.
pub(crate) fn install(requirements: &[Requirement]) -> Result<()> {
    let missing: Vec<_> = requirements
        .iter()
        .filter(|(file, _)| !host::has(file))
        .map(|(_, package)| *package)
        .collect();
    if missing.is_empty() {
        return Ok(());
    }
    update_lists(&missing.join(", "))?;
    host::as_root("apt-get")
        .env("DEBIAN_FRONTEND", "noninteractive")
        .args(["install", "-qq", "--no-install-recommends", "--no-remove"])
        .args(["-o", "DPkg::Lock::Timeout=300"])
        .args(missing)
        .run()
}

/// Unpacks `packages` beneath `root`, running none of their scripts.
pub(crate) fn unpack(packages: &[impl AsRef<str>], root: &Path) -> Result<()> {
    let packages: Vec<_> = packages.iter().map(AsRef::as_ref).collect();
    update_lists(&packages.join(", "))?;
    let downloads = tempfile::tempdir()?;
    host::command("apt-get")
        .current_dir(&downloads)
        .args(["download", "-qq", "-o", "APT::Sandbox::User=root"])
        .args(packages)
        .run()?;
    for deb in fs::read_dir(&downloads)? {
        host::command("dpkg")
            .arg("-x")
            .args([&deb?.path(), root])
            .run()?;
    }
    Ok(())
}

/// `package` and those of its dependencies that this machine lacks.
pub(crate) fn with_missing_dependencies(package: &str) -> Result<Vec<String>> {
    update_lists(package)?;
    let plan = host::command("apt-get")
        .args(["install", "--simulate", "--no-install-recommends", package])
        .read()?;
    Ok(plan
        .lines()
        .filter_map(|line| line.strip_prefix("Inst ")?.split(' ').next())
        .map(str::to_owned)
        .collect())
}

/// The package that a meta-package currently depends on.
pub(crate) fn resolve(meta_package: &str) -> Result<String> {
    update_lists(meta_package)?;
    host::command("apt-cache")
        .env("LC_ALL", "C")
        .args(["depends", meta_package])
        .read()?
        .lines()
        .find_map(|line| line.trim().strip_prefix("Depends: "))
        .map(str::to_owned)
        .with_context(|| format!("apt has no {meta_package}; it is a package of Debian 12"))
}

/// Updates apt's lists once in a run. A new machine has none, and old ones name deleted files.
fn update_lists(wanted: &str) -> Result<()> {
    static REFRESHED: AtomicBool = AtomicBool::new(false);
    ensure!(
        host::has("apt-get"),
        "this machine has no apt-get; install your distribution's equivalent of: {wanted}"
    );
    if !REFRESHED.swap(true, Ordering::Relaxed) {
        eprintln!("Updating the package lists to get {wanted}");
        host::as_root("apt-get").args(["update", "-qq"]).run()?;
    }
    Ok(())
}
