//! Removing a tenant from every store. Workspaces go first, and any that will not stops the rest,
//! so no upper loses its base. Each step can be repeated, and so can the whole after a failure.

use std::sync::Arc;

use axum::{
    Extension, Json,
    extract::{Path, State},
};
use nix::unistd::User;

use super::{
    consult,
    model::{Holding, Offboard, Offboarded},
    readings,
};
use crate::{
    api::{
        Host,
        admission::Ticket,
        error::ApiError,
        workspaces::{answer, parse},
    },
    disks::observe::user_tenant,
    history::Kind,
    state::idempotency,
    tenant::TenantId,
};
use awc_text::Bytes;

/// Delete all that a tenant has, on this host and in the store, and say what had to stay.
#[utoipa::path(
    post,
    path = "/v1/tenants/{tenant}/offboard",
    params(("tenant" = String, Path)),
    request_body = Option<Offboard>,
    responses((status = OK, body = Offboarded))
)]
pub(super) async fn offboard(
    State(host): State<Arc<Host>>,
    Extension(ticket): Extension<Ticket>,
    Path(name): Path<String>,
    body: Option<Json<Offboard>>,
) -> Result<Json<Offboarded>, ApiError> {
    let Json(order) = body.unwrap_or_default();
    ticket.leave_slot();
    let mut job = Job {
        tenant: name.parse().map_err(ApiError::invalid)?,
        report: Offboarded {
            tenant: name,
            dry_run: order.dry_run,
            ..Offboarded::default()
        },
        host,
        ticket,
        order,
    };
    let again = |error: ApiError| error.adding("some of the tenant may be gone; offboard it again");
    if !job.order.history_only {
        let local = job.check().await?;
        job.workspaces(&local).await.map_err(again)?;
        job.store(&local).await.map_err(again)?;
    }
    job.records().await.map_err(again)?;
    if !job.order.history_only {
        job.user_name().await.map_err(again)?;
    }
    Ok(Json(job.report))
}

struct Job {
    host: Arc<Host>,
    ticket: Ticket,
    tenant: TenantId,
    order: Offboard,
    report: Offboarded,
}

fn holding(store: &str, count: impl TryInto<u64>, note: impl Into<String>) -> Holding {
    Holding {
        store: store.into(),
        count: count.try_into().unwrap_or(u64::MAX),
        note: note.into(),
    }
}

impl Job {
    fn removed(&mut self, store: &str, count: impl TryInto<u64>, note: impl Into<String>) {
        self.report.removed.push(holding(store, count, note));
    }

    fn kept(&mut self, store: &str, count: impl TryInto<u64>, why: impl Into<String>) {
        let kept = Some(holding(store, count, why)).filter(|kept| kept.count > 0);
        self.report.kept.extend(kept);
    }

    /// Refuses before anything has gone, if it can tell. Returns the workspaces on this host.
    async fn check(&mut self) -> Result<Vec<String>, ApiError> {
        let tenant = self.tenant.clone();
        let listed = answer(&self.host, self.ticket.clone(), move |all| {
            all.list(|owner| *owner == tenant)
        });
        let Json(local) = listed.await?;
        let obstacles = &mut self.report.obstacles;
        for workspace in &local {
            let name = &workspace.name;
            if workspace.changed && !self.order.discard {
                obstacles.push(format!(
                    "{name} has changes that are in no snapshot; `awc export` saves them, and --discard deletes them"
                ));
            }
            if !workspace.cgroups.is_empty() {
                obstacles.push(format!("commands are running in {name}; end them"));
            }
        }
        for running in self.host.admission.running.all() {
            if running.tenant == self.tenant {
                let id = running.entry().operation.unwrap_or_default();
                obstacles.push(format!(
                    "an operation is under way; `awc wait {id}` waits for it"
                ));
            }
        }
        if !obstacles.is_empty() && !self.order.dry_run {
            let obstacles = obstacles.join("; ");
            return Err(ApiError::conflict(format!(
                "nothing was removed: {obstacles}"
            )));
        }
        Ok(local.into_iter().map(|workspace| workspace.name).collect())
    }

    async fn workspaces(&mut self, names: &[String]) -> Result<(), ApiError> {
        for name in names.iter().filter(|_| !self.order.dry_run) {
            let (tenant, name, discard) = (self.tenant.clone(), parse(name)?, self.order.discard);
            let remove = move |all: &crate::storage::workspace::Workspaces| {
                all.remove(&tenant, &name, discard)
            };
            let Json(_) = answer(&self.host, self.ticket.clone(), remove).await?;
        }
        self.removed("workspaces", names.len(), names.join(", "));
        Ok(())
    }

    async fn store(&mut self, local: &[String]) -> Result<(), ApiError> {
        let (repository, dry_run) = (self.host.repository.clone(), self.order.dry_run);
        let cleared = repository.clear(&self.tenant, local, dry_run).await?;
        self.removed(
            "workspaces_elsewhere",
            cleared.ended.len(),
            cleared.ended.join(", "),
        );
        let freed = |bytes| format!("{}", Bytes(bytes));
        self.removed("snapshots", cleared.snapshots, freed(cleared.store_bytes));
        self.removed(
            "cache_objects",
            cleared.cached.objects,
            freed(cleared.cached.bytes),
        );
        let held = cleared.held.join(", ");
        let why = format!("{held}: another host holds the lease; offboard the tenant there too");
        self.kept("workspaces_elsewhere", cleared.held.len(), why);
        let why = "an upper on some host, or a workspace that is kept, needs them";
        self.kept("snapshots", cleared.needed, why);
        let why = "they may still be running; `awc gc` deletes them after a day";
        self.kept("unfinished_uploads", cleared.unfinished, why);
        let why =
            "never deleted, or a paused host could publish again; they hold names and no files";
        self.kept("lease_records", cleared.chains, why);
        let why = "removals and outcomes of uploads are final; they hold only ids";
        self.kept("store_markers", cleared.markers, why);

        let tenant = self.tenant.clone();
        let forget = move |database: &_| idempotency::forget_tenant(database, &tenant, dry_run);
        let keys = self.host.state.run(forget).await?;
        self.removed("idempotency_keys", keys, "");
        let roster = self.host.config.tenants.get();
        let entries = u64::from(roster.named(self.tenant.as_str()).is_some());
        self.kept(
            "config",
            entries,
            "remove its [[tenants]] entry, or it can come back",
        );
        Ok(())
    }

    /// Last, so that the next user of the name finds nothing of this one's that could be deleted.
    async fn user_name(&mut self) -> Result<(), ApiError> {
        let members = self.host.members.clone();
        if !members.has_owner(&self.tenant).await? {
            return Ok(());
        }
        let is_data =
            |kept: &Holding| ["workspaces_elsewhere", "snapshots"].contains(&&*kept.store);
        if self.report.kept.iter().any(is_data) {
            let why = "a new user with this name would get the workspaces and snapshots that are kept; offboard the tenant again once they have gone";
            self.kept("user_name", 1, why);
            return Ok(());
        }
        if !self.order.dry_run {
            members.forget(self.tenant.clone()).await?;
        }
        self.removed("user_name", 1, "another uid may now use it");
        Ok(())
    }

    async fn records(&mut self) -> Result<(), ApiError> {
        let (tenant, dry_run) = (self.tenant.clone(), self.order.dry_run);
        let work = consult(&self.host, &self.ticket, move |host, history| {
            let mut sessions = Vec::new();
            for session in sessions_of(host, &tenant) {
                let (counts, _) = history.count(&session)?;
                sessions.push((session, counts.values().sum::<u64>()));
            }
            let (counts, payloads) = history.count(&tenant)?;
            let is_counted = readings::now(host).contains_key(tenant.as_str());
            let stuck = match dry_run {
                true => 0,
                false => history.forget(&tenant, || readings::now(host))?,
            };
            Ok((
                counts,
                payloads.saturating_sub(stuck),
                stuck,
                is_counted,
                sessions,
            ))
        });
        let (counts, payloads, stuck, is_counted, sessions) = work.await?;
        let of = |kinds: &[Kind]| -> u64 { kinds.iter().filter_map(|kind| counts.get(kind)).sum() };
        self.removed("events", of(&Kind::EVENTS), "");
        self.removed("operation_index", of(&[Kind::Operation]), "");
        self.removed("usage", of(&[Kind::Usage]), "");
        self.removed("spill", payloads, "");
        self.kept(
            "spill",
            stuck,
            "spill.directory does not let them be deleted",
        );
        self.kept(
            "audit",
            of(&Kind::AUDIT),
            "they expire after audit.retention",
        );
        for (session, records) in sessions {
            let why = format!(
                "its user's work outside `awc run` is the tenant {session}; offboard that too"
            );
            self.kept("session_records", records, why);
        }
        let why = "`awc tenants` and the metrics never count backwards";
        self.kept("counters", u64::from(is_counted), why);
        Ok(())
    }
}

/// The tenants that its users' login sessions are measured as. It may ask the user database.
fn sessions_of(host: &Host, tenant: &TenantId) -> Vec<TenantId> {
    let uids = match host.config.tenants.get().named(tenant.as_str()) {
        Some(entry) => entry.uids.clone(),
        None => Vec::from_iter(
            User::from_name(tenant.as_str())
                .ok()
                .flatten()
                .map(|user| user.uid.as_raw()),
        ),
    };
    let sessions = uids
        .into_iter()
        .filter_map(|uid| user_tenant(uid).parse().ok());
    sessions.filter(|session| session != tenant).collect()
}
