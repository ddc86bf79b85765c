use std::rc::Rc;

use crate::storage::workspace::{
    lifecycle::{Condition, Lifecycle, Lifecycle::*},
    record::MountIntent,
};

/// The quota is a number and the lower is a name, so that states can be compared.
type State = Lifecycle<u8, &'static str>;

fn intent() -> MountIntent {
    MountIntent {
        read_only: true,
        at: None,
    }
}

fn why() -> Option<String> {
    Some("why".into())
}

fn no_claim() -> u8 {
    panic!("the quota of mounts must not be claimed here")
}

fn all_states() -> Vec<State> {
    let mut states = vec![Unmounted, Deleted];
    for problem in [None, why()] {
        states.push(Unverified(problem.clone()));
        states.push(Mounted(intent(), 1, "old", problem.clone()));
        for lower in [None, Some("old")] {
            states.push(Recovering(intent(), 1, lower, problem.clone()));
            states.push(Detached(1, lower, problem.clone()));
        }
    }
    states
}

type Transition = fn(State) -> State;

const TRANSITIONS: [(&str, Transition); 9] = [
    ("listed", |state| state.inherited("new", true, || 2)),
    ("unlisted", |state| state.inherited("new", false, || 2)),
    ("mount_attempted", State::mount_attempted),
    ("mounted", |state| state.mounted(intent(), 2, "new")),
    ("recovered", |state| state.recovered("new", None)),
    ("unmount_recorded", State::unmount_recorded),
    ("overlay_ended", State::overlay_ended),
    ("deleted", State::deleted),
    ("failed", |state| state.failed("new".into())),
];

/// Calls `check` with the state before, the name and the state after of every possible transition.
fn for_each_transition(check: impl Fn(&State, &str, &State)) {
    for (name, transition) in TRANSITIONS {
        for (before, copy) in all_states().iter().zip(all_states()) {
            check(before, name, &transition(copy));
        }
    }
}

#[test]
fn a_workspace_is_mounted_unmounted_and_deleted() {
    let state = State::Unmounted.mount_attempted();
    assert_eq!(state, Unverified(None));
    let state = state.mounted(intent(), 1, "lower");
    assert_eq!(state, Mounted(intent(), 1, "lower", None));
    let state = state.unmount_recorded();
    assert_eq!(state, Detached(1, Some("lower"), None));
    assert_eq!(state.overlay_ended().deleted(), Deleted);
}

#[test]
fn a_start_never_assumes_that_an_upper_has_no_overlay() {
    assert_eq!(State::found(None, no_claim), Unverified(None));
    let state = State::found(Some(intent()), || 1);
    assert_eq!(state, Recovering(intent(), 1, None, None));
}

#[test]
fn an_inherited_lower_is_kept_and_counts_as_one_mount() {
    let wanted = || State::found(Some(intent()), || 1);
    let state = wanted().inherited("old", true, no_claim);
    assert_eq!(state, Mounted(intent(), 1, "old", None));
    let state = wanted().inherited("old", false, no_claim);
    assert_eq!(state, Recovering(intent(), 1, Some("old"), None));
    for is_listed in [false, true] {
        let state = State::found(None, no_claim).inherited("old", is_listed, || 1);
        assert_eq!(state, Detached(1, Some("old"), None));
    }
}

#[test]
fn a_recovery_replaces_the_lower_and_the_problem() {
    let state: State = Recovering(intent(), 1, Some("old"), None);
    let state = state.mount_attempted().failed("why".into());
    assert_eq!(state, Recovering(intent(), 1, Some("old"), why()));
    let state = state.recovered("new", None);
    assert_eq!(state, Mounted(intent(), 1, "new", None));
}

#[test]
fn the_quota_and_the_lower_are_held_until_the_overlay_has_ended() {
    let held = Rc::new(());
    let state = Mounted(intent(), held.clone(), held.clone(), None);
    let state = state.unmount_recorded().failed("in use".into());
    assert_eq!(Rc::strong_count(&held), 3);
    assert_eq!(state.overlay_ended(), Unmounted);
    assert_eq!(Rc::strong_count(&held), 1);
}

#[test]
fn only_the_end_of_the_overlay_frees_a_mount_or_allows_deletion() {
    for_each_transition(|before, name, after| {
        let frees_mount = before.counts_as_mount() && !after.counts_as_mount();
        if frees_mount || (*after == Unmounted && *before != Unmounted) {
            assert_eq!((name, before.intent()), ("overlay_ended", None));
        }
    });
}

#[test]
fn only_an_unmounted_workspace_is_deleted_and_it_stays_deleted() {
    for_each_transition(|before, name, after| {
        let expected = *before == Deleted || (*before == Unmounted && name == "deleted");
        assert_eq!(*after == Deleted, expected, "{before:?}, {name}");
    });
}

#[test]
fn only_a_mount_or_an_unmount_changes_the_intent() {
    for_each_transition(
        |before, name, after| match (before.intent(), after.intent()) {
            (None, Some(_)) => assert_eq!(name, "mounted"),
            (Some(_), None) => assert_eq!(name, "unmount_recorded"),
            (before, after) => assert_eq!(before, after),
        },
    );
}

#[test]
fn the_condition_follows_the_state_and_the_mount_table() {
    let shown = |state: State| [false, true].map(|is_listed| state.condition(is_listed));
    for state in [Unmounted, Unverified(None), Detached(1, None, None)] {
        assert_eq!(shown(state), [Condition::Unmounted; 2]);
    }
    let state = Recovering(intent(), 1, None, why());
    assert_eq!(state.problem(), why().as_ref());
    assert_eq!(shown(state), [Condition::Recovering; 2]);
    for state in [
        Mounted(intent(), 1, "lower", None),
        Detached(1, Some("lower"), None),
        Detached(1, None, why()),
        Unverified(why()),
    ] {
        assert_eq!(shown(state), [Condition::Detached, Condition::Mounted]);
    }
}
