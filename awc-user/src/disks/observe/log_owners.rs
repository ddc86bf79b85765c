//! Finds the cgroup of the container or pod whose log the probes have seen being written.

use std::{
    ffi::OsStr,
    path::{Path, PathBuf},
    time::Duration,
};

use awc_common::LogOwner;
use awc_sys::{
    cgroup::{Hierarchy, descendants},
    process::monotonic,
};

/// The hierarchy is walked no more often than this, however many logs have no container.
const WALK_INTERVAL: Duration = Duration::from_millis(100);

/// The directories of all cgroups at the last walk, parents first.
#[derive(Default)]
pub(super) struct LogOwners {
    directories: Vec<PathBuf>,
    walked_at: Duration,
}

impl LogOwners {
    /// The outermost cgroup that is named after `owner`.
    pub(super) fn cgroup_of(&mut self, hierarchy: &Hierarchy, owner: LogOwner) -> Option<PathBuf> {
        let top = hierarchy.directory(Path::new(""));
        if monotonic() >= self.walked_at + WALK_INTERVAL {
            self.directories = descendants(&top);
            self.walked_at = monotonic();
        }
        let digits = format!("{:0width$x}", owner.digits, width = LogOwner::DIGITS);
        let is_it = |name: &OsStr| is_named_after(&name.to_string_lossy(), owner.is_pod, &digits);
        let mut all = self.directories.iter();
        let found = all.find(|directory| directory.file_name().is_some_and(is_it))?;
        Some(found.strip_prefix(&top).ok()?.into())
    }
}

fn is_named_after(name: &str, is_pod: bool, digits: &str) -> bool {
    if is_pod {
        let name = name.strip_suffix(".slice").unwrap_or(name);
        return name.ends_with(digits) && (name.starts_with("pod") || name.contains("-pod"));
    }
    let name = name.strip_suffix(".scope").unwrap_or(name);
    let id = name.rsplit('-').next().unwrap_or(name);
    id.len() == 64 && id.starts_with(digits)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_container_or_pod_is_found_under_either_cgroup_driver() {
        let id = "0123456789ab".repeat(6)[..64].to_owned();
        let is_container = |name: &str| is_named_after(name, false, "0123456789ab");
        assert!(is_container(&id) && is_container(&format!("docker-{id}.scope")));
        assert!(!is_container("docker-0123456789ab.scope"));
        let is_pod = |name| is_named_after(name, true, "0016d3cca427");
        assert!(is_pod("pod1b4e28ba-2fa1-11d2-883f-0016d3cca427"));
        assert!(is_pod(
            "kubepods-pod1b4e28ba_2fa1_11d2_883f_0016d3cca427.slice"
        ));
        assert!(!is_pod("docker-0016d3cca427"));
    }
}
