//! `awc top` from polls and keys to the screen.

use awc_protocol::usage::{Device, DeviceOp, Devices, Histogram, Tenant, Tenants};
use ratatui::{
    Terminal,
    backend::TestBackend,
    buffer::Buffer,
    crossterm::event::KeyCode,
    style::{Color, Modifier},
};

use super::{
    state::{Sample, State},
    view,
};
use crate::fixtures::{self, HOSTILE, HOSTILE_SHOWN, MIB, tenant};

fn sample(seconds: f64, tenants: Vec<Tenant>) -> Sample {
    let devices = Vec::new();
    Sample {
        status: fixtures::status(),
        tenants: Tenants {
            sampled_at_seconds: seconds,
            tenants,
        },
        devices: Ok(Devices { devices }),
    }
}

fn device(name: &str, buckets: &[(usize, u64)]) -> Device {
    let mut counts = vec![0; 22];
    for &(bucket, count) in buckets {
        counts[bucket] = count;
    }
    let latency = Histogram {
        counts,
        sum_seconds: 0.0,
    };
    Device {
        name: name.into(),
        ops: vec![DeviceOp {
            op: "write".into(),
            bytes: 0,
            latency,
        }],
    }
}

/// Over two seconds `idle` does nothing, `busy` dirties 4 MiB and writes 2 MiB directly,
/// and `vdb` completes quick requests, after slow ones earlier.
fn running() -> State {
    let mut before = sample(10.0, vec![tenant("idle", 900 * MIB), tenant("busy", MIB)]);
    let devices = vec![device("vdb", &[(20, 5000)])];
    before.devices = Ok(Devices { devices });
    let tenants = vec![tenant("idle", 900 * MIB), tenant("busy", 5 * MIB)];
    let mut now = sample(12.0, tenants);
    now.tenants.tenants[1].usage.direct_bytes = Some(2 * MIB);
    let devices = vec![
        device("vda", &[(21, 9)]),
        device("vdb", &[(2, 90), (6, 10), (20, 5000)]),
    ];
    now.devices = Ok(Devices { devices });
    let mut state = State::new(before);
    state.update(now);
    state
}

fn buffer(state: &State, width: u16, height: u16, colour: bool) -> Buffer {
    let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
    let drawn = terminal.draw(|frame| view::draw(frame, state, colour));
    drawn.unwrap();
    terminal.backend().buffer().clone()
}

fn text(buffer: &Buffer) -> String {
    let rows = buffer.content.chunks(usize::from(buffer.area.width).max(1));
    rows.flat_map(|row| row.iter().map(|cell| cell.symbol()).chain(["\n"]))
        .collect()
}

#[track_caller]
fn assert_shows(state: &State, facts: &[&str]) -> String {
    let screen = text(&buffer(state, 80, 24, true));
    for fact in facts {
        assert!(screen.contains(fact), "{fact} is not in\n{screen}");
    }
    screen
}

fn order(state: &State) -> Vec<&str> {
    let tenants = state.tenants();
    tenants.iter().map(|tenant| tenant.name.as_str()).collect()
}

#[test]
fn a_standard_terminal_shows_every_pane() {
    let facts = [
        "Ladder of /srv",
        "NEW_MOUNTS_DISABLED in 40 s",
        "free space is low",
        "(deleted) /srv/busy.log",
        "p50 <64us  p99 <1ms",
    ];
    let screen = assert_shows(&running(), &facts);
    let busy = screen.lines().find(|line| line.starts_with("busy"));
    let busy = busy.unwrap();
    assert!(busy.contains("3.0 MiB") && busy.ends_with('█'), "{busy}");
}

#[test]
fn the_blame_gets_a_line_of_its_own_and_growth_a_column() {
    let mut state = running();
    state.sample.status.volumes[1].blame = fixtures::blame(Some("log"));
    state.sample.tenants.tenants[0].growth.grown_bytes = Some(-2048);
    let blame = "blame log: 90% of the growth, +7.0 MiB, (deleted) /srv/a.log";
    assert_shows(&state, &[blame, "NEW_MOUNTS_DISABLED in 40 s", "-2.0 KiB"]);
    state.sample.status.volumes[1].blame = fixtures::blame(None);
    assert_shows(&state, &["Nobody accounts for it: awc space /srv"]);
    (0..4).for_each(|_| state.press(KeyCode::Char('s').into()));
    assert_eq!(order(&state), ["busy", "idle"]);
}

#[test]
fn without_colour_the_current_step_is_still_lit() {
    let buffer = buffer(&running(), 160, 48, false);
    let cells = || buffer.content.iter();
    assert!(cells().all(|cell| cell.fg == Color::Reset && cell.bg == Color::Reset));
    let lit = cells().filter(|cell| cell.modifier.contains(Modifier::REVERSED));
    let lit = lit.map(|cell| cell.symbol()).collect::<String>();
    assert_eq!(lit.trim(), "[PREFETCH_DISABLED]");
}

#[test]
fn every_size_of_screen_draws_and_a_tiny_one_says_so() {
    let mut empty = sample(0.0, Vec::new());
    empty.status.volumes.clear();
    let mut empty = State::new(empty);
    for key in [KeyCode::Down, KeyCode::Left, KeyCode::Right] {
        empty.press(key.into());
    }
    for state in [running(), empty] {
        for width in [0, 1, 67, 68, 79, 132, 400] {
            for height in [0, 1, 17, 18, 32] {
                let screen = text(&buffer(&state, width, height, true));
                assert_eq!(screen.contains("TENANT"), width >= 68 && height >= 18);
            }
        }
    }
    assert!(text(&buffer(&running(), 59, 1, true)).contains("needs 68x18"));
}

#[test]
fn hostile_names_stay_text() {
    let mut first = sample(1.0, vec![tenant(HOSTILE, MIB)]);
    first.status.volumes[1].path = HOSTILE.into();
    let mut state = State::new(first);
    state.press(KeyCode::Down.into());
    let screen = text(&buffer(&state, 160, 48, true));
    // The ladder's title, both tables, and the hot files' title, path and owner.
    assert_eq!(screen.matches(r"\u{202e}b").count(), 6, "{screen}");
    assert!(screen.contains(HOSTILE_SHOWN) && !screen.contains(['\x1b', '\u{202e}']));
}

#[test]
fn a_restart_gives_no_rate_and_then_a_true_one() {
    let mut state = running();
    state.update(sample(1.0, vec![tenant("busy", 700 * MIB)]));
    assert_eq!(state.history.rate("busy").write, None);
    state.update(sample(2.0, vec![tenant("busy", 701 * MIB)]));
    assert_eq!(state.history.rate("busy").write, Some(MIB as f64));
}

#[test]
fn a_lost_daemon_is_announced_until_it_returns() {
    let mut state = running();
    state.disconnect("awcd is not listening".into());
    assert_shows(&state, &["DISCONNECTED", "awcd is not listening"]);
    state.update(sample(99.0, vec![tenant("busy", 700 * MIB)]));
    assert_eq!(state.history.rate("busy").write, None);
    assert!(!assert_shows(&state, &["Ladder of"]).contains("DISCONNECTED"));
}

#[test]
fn rates_survive_repeated_readings_new_tenants_and_missing_probes() {
    let mut state = running();
    state.update(sample(12.0, state.sample.tenants.tenants.clone()));
    assert_eq!(state.history.rate("busy").write, Some(3.0 * MIB as f64));

    let mut blind = tenant("idle", 900 * MIB);
    blind.usage.dirtied_bytes = None;
    state.update(sample(13.0, vec![blind, tenant("new", MIB)]));
    assert_eq!(state.history.rate("idle").write, None);
    assert_eq!(state.history.rate("new").write, Some(MIB as f64));
    assert_eq!(state.history.rates("busy").count(), 0);
}

#[test]
fn a_selection_follows_its_tenant_through_a_sort() {
    let mut state = running();
    state.press(KeyCode::Down.into());
    assert_eq!(order(&state), ["busy", "idle"]);
    (0..3).for_each(|_| state.press(KeyCode::Char('s').into()));
    assert_eq!(order(&state), ["idle", "busy"]);
    assert!(!assert_shows(&state, &["Hot files of busy", "▾TOTAL"]).contains("idle.log"));
}

#[test]
fn keys_choose_a_volume_and_scroll_to_the_last_tenant() {
    let mut state = running();
    state.press(KeyCode::Right.into());
    assert_shows(&state, &["Ladder of / ", "p50 >17s"]);

    let many = (0..50).map(|index| tenant(&format!("t{index:02}"), 0));
    state.update(sample(13.0, many.collect()));
    (0..9).for_each(|_| state.press(KeyCode::PageDown.into()));
    assert_shows(&state, &["-50/50", "\nt49 "]);
}

#[test]
fn a_reader_comes_before_an_idle_tenant_that_once_wrote() {
    let mut state = running();
    let mut tenants = state.sample.tenants.tenants.clone();
    tenants[1].usage.read_bytes = Some(MIB);
    state.update(sample(13.0, tenants));
    assert_eq!(order(&state), ["busy", "idle"]);
}

#[test]
fn only_a_file_of_a_real_upper_is_shown_by_its_workspace() {
    let mut state = running();
    state.sample.status.database.path = "/s/db/state.db".into();
    for (tenant, top) in state.sample.tenants.tenants.iter_mut().zip(["s", "t"]) {
        tenant.hot_files[0].path = Some(format!("/{top}/workspaces/a/b/upper/c/d"));
    }
    assert_shows(&state, &["a/b: c/d", "/t/workspaces/a/b/upper/c/d"]);
}
