//! The descriptors that systemd hands back from its store.

use std::{
    fs::File,
    io,
    os::fd::FromRawFd,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
};

/// Takes the descriptors and their names, once. Call it before any child is started.
pub fn stored_descriptors() -> io::Result<Vec<(String, File)>> {
    static IS_TAKEN: AtomicBool = AtomicBool::new(false);
    if IS_TAKEN.swap(true, SeqCst) {
        return Ok(Vec::new());
    }
    let passed = sd_notify::listen_fds_with_names()?;
    // SAFETY: they were passed to this very process, are open, and are taken only once.
    let own = |(number, name)| (name, unsafe { File::from_raw_fd(number) });
    Ok(passed.map(own).collect())
}
