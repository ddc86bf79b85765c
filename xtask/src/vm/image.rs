//! What a guest boots: one of Debian's kernels, and an initramfs that can mount the host's root.

use crate::debian;
use crate::host::{self, Run};
use anyhow::{Context, Result};
use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

/// The modules needed to mount the root, and two whose device nodes udev would have made.
const EARLY_MODULES: [&str; 6] = [
    "virtio_pci",
    "9pnet_virtio",
    "9p",
    "overlay",
    "loop",
    "fuse",
];

#[derive(Clone, Copy, clap::ValueEnum)]
pub(super) enum Series {
    #[value(name = "6.1")]
    V6_1,
    #[value(name = "6.12")]
    V6_12,
}

/// A kernel package, unpacked.
pub(super) struct Kernel {
    root: PathBuf,
    pub(super) release: String,
}

impl Kernel {
    pub(super) fn fetch(series: Series) -> Result<Self> {
        let meta_package = match series {
            Series::V6_1 => "linux-image-amd64",
            Series::V6_12 => "linux-image-6.12-amd64",
        };
        let root = host::cached(meta_package, |root| {
            debian::unpack(&[debian::resolve(meta_package)?], root)?;
            host::command("depmod")
                .arg("--basedir")
                .arg(root)
                .arg(release_in(root)?)
                .run()
        })?;
        let release = release_in(&root)?;
        Ok(Self { root, release })
    }

    pub(super) fn image(&self) -> PathBuf {
        self.root.join(format!("boot/vmlinuz-{}", self.release))
    }

    /// Writes an initramfs in `dir` that boots into the shell script `tests`.
    pub(super) fn initramfs(&self, tests: &str, dir: &Path) -> Result<PathBuf> {
        let busybox = host::cached("busybox", |root| debian::unpack(&["busybox-static"], root))?
            .join("bin/busybox");
        let tree = dir.join("tree");
        fs::create_dir_all(tree.join("modules"))?;
        fs::copy(&busybox, tree.join("busybox"))?;
        fs::write(tree.join("init"), include_str!("init.sh"))?;
        fs::set_permissions(tree.join("init"), fs::Permissions::from_mode(0o755))?;
        fs::write(tree.join("tests"), tests)?;
        let modules = self.root.join("lib/modules").join(&self.release);
        let modules = modules.canonicalize()?.into_os_string();
        fs::write(tree.join("module-dir"), modules.as_encoded_bytes())?;
        for (order, module) in self.early_modules()?.iter().enumerate() {
            let name = module.file_name().unwrap_or_default().display();
            fs::copy(module, tree.join(format!("modules/{order:02}-{name}")))?;
        }

        let archive = dir.join("initramfs");
        host::command(busybox)
            .args(["sh", "-c", "./busybox find . | ./busybox cpio -o -H newc"])
            .current_dir(tree)
            .stdout(File::create(&archive)?)
            .read()?;
        Ok(archive)
    }

    /// The files of [`EARLY_MODULES`], each after those it depends on.
    fn early_modules(&self) -> Result<Vec<PathBuf>> {
        let plan = host::command("modprobe")
            .args(["--show-depends", "--all", "--config=/dev/null"])
            .args(["--set-version", &self.release, "--dirname"])
            .arg(&self.root)
            .args(EARLY_MODULES)
            .read()?;
        let mut files = Vec::new();
        for file in plan.lines().filter_map(|line| line.strip_prefix("insmod ")) {
            let file = PathBuf::from(file.trim_end());
            if !files.contains(&file) {
                files.push(file);
            }
        }
        Ok(files)
    }
}

fn release_in(root: &Path) -> Result<String> {
    let modules = root.join("lib/modules");
    let release = fs::read_dir(&modules).ok().and_then(|mut dir| dir.next());
    let release = release.with_context(|| format!("{} holds no kernel", modules.display()))?;
    Ok(release?.file_name().to_string_lossy().into_owned())
}
