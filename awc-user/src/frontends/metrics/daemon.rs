//! The daemon's metrics about itself: admission and the state database.

use awc_governor::{Gate, Lane};
use awc_sys::process::monotonic;

use super::exposition::Exposition;
use crate::{
    service::{Caller, Host, Scope, limits, status},
    state::Condition,
};

pub(super) fn render(out: &mut Exposition, host: &Host) {
    let help =
        "How much of a limit is in use; for a limit on each tenant, by the one that uses most.";
    let mut family = out.family("awc_limit_used", help);
    for (limit, used) in limits::usage(host, &Caller::Operator, &Scope::All) {
        family.series(&[("limit", limit.key)], used);
    }
    governor(out, host);
    database(out, host);
}

fn governor(out: &mut Exposition, host: &Host) {
    let load = host.admission.governor.snapshot();
    let mut family = out.family("awc_governor_running", "Operations that hold a slot.");
    for &lane in Lane::ALL {
        family.series(&[("lane", lane.name())], load.lane(lane).running);
    }
    let mut family = out.family("awc_governor_waiting", "Parked operations.");
    for &lane in Lane::ALL {
        family.series(&[("lane", lane.name())], load.lane(lane).waiting);
    }
    let mut family = out.family("awc_governor_sheds_total", "Final refusals, by gate.");
    for &gate in Gate::ALL.iter().filter(|&&gate| gate != Gate::Reserve) {
        family.series(&[("gate", gate.name())], load.sheds(gate));
    }
    let help = "Tenants' operations refused because only the operator's slots were free.";
    let refusals = host.admission.reserve.refusals();
    out.single("awc_governor_reserve_refusals_total", help, refusals);
    let help = "How many operations may run now.";
    out.single("awc_governor_limit", help, load.limit);
    let help = "Memory charged past the budget.";
    out.single("awc_governor_overdrawn_bytes", help, load.overdrawn_bytes);
}

fn database(out: &mut Exposition, host: &Host) {
    let database = status::database(&host.state, monotonic());
    let help = "1 for the state that the daemon's database is in, and 0 for the others.";
    let mut family = out.family("awc_database_state", help);
    for state in Condition::ALL.map(Condition::label) {
        family.series(&[("state", state)], u8::from(state == database.state));
    }
    let help = "Time since the database was last looked at.";
    let age = database.reading_age_seconds;
    out.single("awc_database_reading_age_seconds", help, age);
    let mut optional =
        |name, help, value: Option<u64>| value.inspect(|value| out.single(name, help, value));
    let help = "The size of the state database.";
    optional("awc_database_bytes", help, database.bytes);
    let help = "The size of the state database's log.";
    optional("awc_database_wal_bytes", help, database.wal_bytes);
    let Some(guard) = database.guard else { return };
    let help = "The free space that the database's guard last measured.";
    optional("awc_database_available_bytes", help, guard.available_bytes);
    let help = "The free space at or below which writes to the database are refused.";
    out.single("awc_database_reserve_bytes", help, guard.reserve_bytes);
    let help = "Writes refused for lack of space, the daemon's own among them.";
    out.single("awc_database_refused_writes_total", help, guard.refusals);
}
