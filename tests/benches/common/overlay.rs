//! A plain overlayfs mount, to compare a workspace with.

use std::{
    fs,
    path::{Path, PathBuf},
};

use nix::mount::{MntFlags, MsFlags, mount, umount2};

pub(crate) struct Overlay(PathBuf);

impl Overlay {
    /// Mounts an overlay on `lower`. Creates the upper, the work directory and the mount point in
    /// `dir`.
    pub(crate) fn new(lower: &Path, dir: &Path) -> Self {
        let [upper, work, point] = ["upper", "work", "merged"].map(|name| dir.join(name));
        for dir in [&upper, &work, &point] {
            fs::create_dir(dir).unwrap();
        }
        let [lower, upper, work] = [lower, &upper, &work].map(Path::display);
        let options = format!("lowerdir={lower},upperdir={upper},workdir={work},index=on");
        let overlay = Some("overlay");
        mount(overlay, &point, overlay, MsFlags::empty(), Some(&*options)).unwrap();
        Self(point)
    }

    pub(crate) fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for Overlay {
    fn drop(&mut self) {
        umount2(&self.0, MntFlags::MNT_DETACH).ok();
    }
}
