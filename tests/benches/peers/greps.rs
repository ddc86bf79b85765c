//! The greps of the whole tree. Each must name the same files as a grep of the tree on ext4.

use std::path::Path;

use awc_tests::run;

use crate::{
    Bench,
    chart::Chart,
    grep_bound,
    margin::print_margin,
    nydus,
    overlay::Overlay,
    packed_tree::PackedTree,
    ratio::ratio_row,
    report::percentile,
    rows::{ROUNDS, TREE_ROUNDS, UNLEARNED, timed, with_nydus_cache},
    spent::Spent,
    walks::{GREP, walk},
};

const COLD_TARGET: f64 = 0.35;
/// Two warm greps differ by less than the machine's noise, so each round has several pairs of them.
const WARM_PAIRS: usize = 20;

/// Knows which files a grep must name.
struct Grep(Vec<String>);

impl Grep {
    fn new(bench: &Bench) -> Self {
        Self(sorted_lines(&run(&mut walk(GREP, &bench.tree))))
    }

    fn seconds(&self, dir: &Path) -> f64 {
        let (seconds, output) = timed(|| run(&mut walk(GREP, dir)));
        assert_eq!(sorted_lines(&output), self.0);
        seconds
    }

    /// Times the third grep in a new mount. Nydus's second is still slower than its later ones.
    fn warm_seconds(&self, dir: &Path) -> f64 {
        self.seconds(dir);
        self.seconds(dir);
        self.seconds(dir)
    }
}

fn sorted_lines(text: &str) -> Vec<String> {
    let mut lines = Vec::from_iter(text.lines().map(str::to_owned));
    lines.sort();
    lines
}

pub(crate) fn cold(bench: &Bench, chart: &mut Chart) {
    let (grep, packed) = (Grep::new(bench), PackedTree::new(bench));
    for network in &bench.networks {
        let (mut spent, mut bound) = (Spent::default(), Vec::new());
        let pairs = [(); TREE_ROUNDS].map(|()| {
            let bare = grep_bound::cold_grep(bench, network, &packed, grep.0.len()).0;
            let host = bench.host(network, UNLEARNED);
            let (_, path) = host.mount("linux");
            let ours = spent.on(&host.0, || grep.seconds(&path));
            let theirs = with_nydus_cache(bench, |cache| {
                grep.seconds(nydus::Mount::new(bench, network, cache).path())
            });
            bound.push((bare, theirs));
            (ours, theirs)
        });
        chart.add(&network.row("cold grep"), &pairs, "Nydus", COLD_TARGET);
        spent.print();
        let what = network.row("bound: cold grep");
        ratio_row(&what, &bound, "Nydus", COLD_TARGET);
    }
}

/// Times the greps that follow a cold one: in the same mount, and in a second mount.
pub(crate) fn repeated(bench: &Bench, chart: &mut Chart) {
    let (grep, network) = (Grep::new(bench), &bench.networks[0]);
    let rounds = [(); ROUNDS].map(|()| {
        let host = bench.host(network, UNLEARNED);
        let (_, path) = host.mount("linux");
        let our_warm = grep.warm_seconds(&path);
        let our_fork = grep.seconds(&host.mount("linux").1);
        with_nydus_cache(bench, |cache| {
            let mount = || nydus::Mount::new(bench, network, cache);
            let first = mount();
            let warm = (our_warm, grep.warm_seconds(first.path()));
            (warm, (our_fork, grep.seconds(mount().path())))
        })
    });
    chart.add("warm grep", &rounds.map(|round| round.0), "Nydus", 0.55);
    let (what, peer) = ("first grep in a second fork", "a second Nydus mount");
    chart.add(what, &rounds.map(|round| round.1), peer, 0.25);
}

/// The seconds of two greps in a row. Other trees have been read just before the first, and this
/// machine may have dropped some of the tree's pages meanwhile.
type Twice = [f64; 2];

/// Compares a warm grep, and its bound, with one through overlayfs on ext4.
pub(crate) fn warm(bench: &Bench, chart: &mut Chart) {
    let (grep, network) = (Grep::new(bench), &bench.networks[0]);
    let packed = PackedTree::new(bench);
    let bare_tree = || grep_bound::cold_grep(bench, network, &packed, grep.0.len()).1;
    let twice = |dir: &Path| -> Twice { [grep.seconds(dir), grep.seconds(dir)] };
    let (mut pairs, mut bound, mut requests) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        let host = bench.host(network, UNLEARNED);
        let (_, path) = host.mount("linux");
        let plain = Overlay::new(&bench.tree, &bench.new_dir());
        for dir in [&path, plain.path()] {
            grep.seconds(dir);
        }
        let mut bare = bare_tree();
        let requests_so_far = || host.0.scrape().sum("awc_lower_requests_total", &[]);
        for _ in 0..WARM_PAIRS {
            let before = requests_so_far();
            let (ours, on_ext4) = (twice(&path), twice(plain.path()));
            pairs.push((ours, on_ext4));
            requests.push(requests_so_far() - before);
            match bare.grep() {
                Some(seconds) => bound.push((seconds, on_ext4[0])),
                None => bare = bare_tree(),
            }
        }
    }
    let nth = |at: usize| Vec::from_iter(pairs.iter().map(|(ours, ext4)| (ours[at], ext4[at])));
    let (peer, most) = ("overlayfs on ext4", 1.1);
    chart.add("warm grep", &nth(1), peer, most);
    print_margin(&nth(1));
    chart.add("the same, after other greps", &nth(0), peer, most);
    print_margin(&nth(0));
    ratio_row("bound: after other greps", &bound, peer, most);
    print_margin(&bound);
    let [median, most] = [50, 100].map(|percent| percentile(&requests, percent));
    println!("    FUSE requests of two greps in a row: {median}, and {most} at most");
}
