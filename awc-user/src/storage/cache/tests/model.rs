//! The choice of victims, against a model that sorts everything.

use proptest::{prelude::*, sample::select as one_of, test_runner::RngSeed};

use super::super::{
    Segment,
    entry::{CacheEntry, FileState},
    eviction::{EvictionGoal, select},
};

fn entry() -> impl Strategy<Value = CacheEntry> {
    use FileState::*;
    let state = one_of(&[Present, Present, Present, Installing, Corrupt, Evicted]);
    let (segment, pinned) = (one_of(&Segment::ALL[..3]), prop::bool::weighted(0.2));
    let fields = (state, segment, pinned, 0..50_u32, 0..20_u64);
    fields.prop_map(
        |(state, unpinned_segment, pinned, bytes, last_used)| CacheEntry {
            unpinned_segment,
            pinned,
            bytes,
            ..CacheEntry::new(state, last_used)
        },
    )
}

fn model(index: &[CacheEntry], goal: EvictionGoal) -> Vec<usize> {
    let (mut victims, mut freed) = (Vec::new(), 0);
    for segment in [Segment::OneHit, Segment::Hot, Segment::Metadata] {
        if freed >= goal.bytes {
            break;
        }
        let mut oldest_first: Vec<_> = index.iter().enumerate().collect();
        oldest_first.sort_by_key(|(_, entry)| entry.last_used);
        for (key, entry) in oldest_first {
            let spared = segment != Segment::OneHit
                && entry.last_used >= goal.spare_since.unwrap_or(u64::MAX);
            if entry.state == FileState::Present
                && entry.segment() == segment
                && !spared
                && freed < goal.bytes + goal.extra_bytes
            {
                victims.push(key);
                freed += u64::from(entry.bytes);
            }
        }
    }
    victims
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(4), failure_persistence: None, cases: 1000, ..ProptestConfig::default() })]

    #[test]
    fn victims_are_those_of_the_model(
        index in prop::collection::vec(entry(), 0..60),
        bytes in 0..600_u64,
        extra_bytes in 0..100_u64,
        spare_since in prop::option::of(0..20_u64),
    ) {
        let goal = EvictionGoal { bytes, extra_bytes, spare_since };
        let victims = select(index.iter().copied().enumerate(), goal);
        prop_assert_eq!(victims.iter().map(|victim| victim.key).collect::<Vec<_>>(), model(&index, goal));
    }
}
