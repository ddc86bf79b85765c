//! The daemon's metrics about itself: admission and the state database.

use awc_governor::{Gate, Lane};

use super::{
    Host,
    caller::{Caller, Scope},
    exposition::Exposition,
    limits, views,
};
use crate::state::Condition;
use awc_sys::process::monotonic;

pub(super) fn render(out: &mut Exposition, host: &Host) {
    let help =
        "How much of a limit is in use; for a limit on each tenant, by the one that uses most.";
    let mut family = out.family("awc_limit_used", "gauge", help);
    for (limit, used) in limits::usage(host, &Caller::Operator, &Scope::All) {
        family.series(&[("limit", limit.key)], used);
    }
    governor(out, host);
    database(out, host);
}

fn governor(out: &mut Exposition, host: &Host) {
    let load = host.admission.governor.snapshot();
    let mut family = out.family(
        "awc_governor_running",
        "gauge",
        "Operations that hold a slot.",
    );
    for &lane in Lane::ALL {
        family.series(&[("lane", lane.name())], load.lane(lane).running);
    }
    let mut family = out.family("awc_governor_waiting", "gauge", "Parked operations.");
    for &lane in Lane::ALL {
        family.series(&[("lane", lane.name())], load.lane(lane).waiting);
    }
    let mut family = out.family(
        "awc_governor_sheds_total",
        "counter",
        "Final refusals, by gate.",
    );
    for &gate in Gate::ALL.iter().filter(|&&gate| gate != Gate::Reserve) {
        family.series(&[("gate", gate.name())], load.sheds(gate));
    }
    let help = "Tenants' operations refused because only the operator's slots were free.";
    (out.family("awc_governor_reserve_refusals_total", "counter", help))
        .series(&[], host.admission.reserve.refusals());
    (out.family(
        "awc_governor_limit",
        "gauge",
        "How many operations may run now.",
    ))
    .series(&[], load.limit);
    (out.family(
        "awc_governor_overdrawn_bytes",
        "gauge",
        "Memory charged past the budget.",
    ))
    .series(&[], load.overdrawn_bytes);
}

fn database(out: &mut Exposition, host: &Host) {
    let database = views::database(&host.state, monotonic());
    let help = "1 for the state that the daemon's database is in, and 0 for the others.";
    let mut family = out.family("awc_database_state", "gauge", help);
    for state in Condition::ALL.map(Condition::label) {
        family.series(&[("state", state)], u8::from(state == database.state));
    }
    let help = "Time since the database was last looked at.";
    (out.family("awc_database_reading_age_seconds", "gauge", help))
        .series(&[], database.reading_age_seconds);
    let guard = database.guard.as_ref();
    let mut series = |name, kind, help, value: Option<u64>| {
        let mut family = out.family(name, kind, help);
        value
            .into_iter()
            .for_each(|value| family.series(&[], value));
    };
    series(
        "awc_database_bytes",
        "gauge",
        "The size of the database.",
        database.bytes,
    );
    series(
        "awc_database_wal_bytes",
        "gauge",
        "The size of its log.",
        database.wal_bytes,
    );
    series(
        "awc_database_reserve_bytes",
        "gauge",
        "The free space at or below which its writes are refused.",
        guard.map(|guard| guard.reserve_bytes),
    );
    series(
        "awc_database_available_bytes",
        "gauge",
        "The free space that its guard last measured.",
        guard.and_then(|guard| guard.available_bytes),
    );
    series(
        "awc_database_refused_writes_total",
        "counter",
        "Writes refused for lack of space, the daemon's own among them.",
        guard.map(|guard| guard.refusals),
    );
}
