//! Chooses the few directories that show where the space is.
//!
//! A directory is chosen if it is large without the chosen directories beneath it. So a chain of
//! ancestors gives only its deepest member, and a thousand small siblings give their parent.

use std::{
    cmp::Reverse,
    path::{Path, PathBuf},
};

use super::tree::{Measure, Totals, Tree};

#[derive(Debug)]
pub(crate) struct Directory {
    pub path: PathBuf,
    pub totals: Totals,
    /// The part of `totals` that is in no chosen directory beneath this one.
    pub own: Totals,
}

/// How many directories a measure may choose, and the least amount that is worth choosing.
fn bounds(measure: Measure) -> (usize, u64) {
    match measure {
        Measure::Bytes => (10, 32 << 10),
        Measure::Inodes => (10, 10),
        Measure::GrownBytes => (5, 32 << 10),
        Measure::GrownInodes => (5, 10),
    }
}

/// The directory at `top`, whose path is `path`, and the largest ones beneath it.
pub(super) fn beneath(tree: &Tree, top: usize, path: &Path) -> Vec<Directory> {
    let mut is_inside = vec![false; top + 1];
    for index in (0..=top).rev() {
        let parent = tree.nodes[index].parent;
        is_inside[index] =
            index == top || parent.is_some_and(|up| is_inside.get(up) == Some(&true));
    }
    let inside = Vec::from_iter((0..top).filter(|&index| is_inside[index]));
    let mut chosen = vec![top];
    for measure in Measure::ALL {
        let (most, least) = bounds(measure);
        let least = least.max(tree.nodes[top].totals[measure] / 500);
        let amounts = std::iter::successors(Some(least), |least| least.checked_add(least / 2));
        let mut attempts = amounts.map(|least| holding(tree, &inside, measure, least));
        chosen.extend((attempts.find(|found| found.len() <= most)).unwrap_or_default());
    }
    chosen.sort_by_key(|&index| Reverse(index));
    chosen.dedup();

    let describe = |&index: &usize| {
        let mut own = tree.nodes[index].totals;
        for &other in &chosen {
            let mut above = tree.ancestors(other).skip(1);
            if above.find(|ancestor| chosen.contains(ancestor)) == Some(index) {
                own -= tree.nodes[other].totals;
            }
        }
        Directory {
            path: (path.iter().chain(&tree.path_from(top, index))).collect(),
            totals: tree.nodes[index].totals,
            own,
        }
    };
    chosen.iter().map(describe).collect()
}

/// Those of `candidates` that hold `least` without the ones that are returned beneath them.
fn holding(tree: &Tree, candidates: &[usize], measure: Measure, least: u64) -> Vec<usize> {
    let (mut found, mut in_found) = (Vec::new(), vec![0u64; tree.nodes.len()]);
    for &index in candidates {
        let node = &tree.nodes[index];
        if node.totals[measure].saturating_sub(in_found[index]) >= least {
            found.push(index);
            in_found[index] = node.totals[measure];
        }
        if let Some(parent) = node.parent {
            in_found[parent] = in_found[parent].saturating_add(in_found[index]);
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::{super::tree::Builder, *};

    #[test]
    fn a_chain_gives_its_end_and_many_siblings_give_their_parent() {
        let builder = Builder::default();
        let top = builder.top(Path::new("/"));
        let descend = |path: &str| (Path::new(path).iter()).fold(top.clone(), |up, n| up.child(n));
        descend("var/lib/db/wal").add(Totals([900 << 20, 1, 0, 0]));
        let jobs = descend("srv/jobs");
        for job in 0..40 {
            (jobs.child(job.to_string().as_ref())).add(Totals([10 << 20, 0, 0, 0]));
        }
        descend("var/spool").add(Totals([0, 5000, 0, 0]));
        drop((jobs, top));
        let tree = builder.finish();
        let found = beneath(&tree, tree.nodes.len() - 1, Path::new("/v"));
        let mut paths = Vec::from_iter(found.iter().map(|one| one.path.to_str().unwrap()));
        paths.sort_unstable();
        assert_eq!(
            paths,
            ["/v", "/v/srv/jobs", "/v/var/lib/db/wal", "/v/var/spool"]
        );
        assert_eq!(found[0].own, Totals::default());
    }
}
