//! Who is calling, and what they may see.

use std::sync::Arc;

use awc_protocol::OPERATOR;
use nix::unistd::{Uid, User};

use super::{
    error::{Code, Error, Result},
    tenant_uids::TenantUids,
};
use crate::{config::TenantTable, disks::observe::user_tenant, live::Live, tenant::TenantId};

#[derive(Clone, Debug)]
pub(crate) enum Caller {
    /// Root, or the user that the daemon runs as.
    Operator,
    Tenant {
        name: TenantId,
        uid: u32,
    },
}

/// The tenants whose figures a call may see.
#[derive(Clone, Debug)]
pub(crate) enum Scope {
    All,
    /// The tenant that the call is for, then the tenant as which its login sessions are measured.
    Only(Vec<String>),
}

impl Scope {
    /// Whether the call may see this tenant's workspaces, operations and payloads.
    pub(super) fn owns(&self, tenant: &TenantId) -> bool {
        self.owns_named(tenant.as_str())
    }

    pub(super) fn owns_named(&self, tenant: &str) -> bool {
        match self {
            Self::All => true,
            Self::Only(names) => names.first().is_some_and(|own| own == tenant),
        }
    }

    pub(super) fn includes(&self, tenant: &str) -> bool {
        match self {
            Self::All => true,
            Self::Only(names) => names.iter().any(|name| name == tenant),
        }
    }
}

impl Caller {
    /// The tenant that owns what a call makes. Only the operator can act for another.
    pub(super) fn tenant(&self, acting_for: Option<&str>) -> Result<TenantId> {
        match self {
            Self::Tenant { name, .. } => Ok(name.clone()),
            Self::Operator => (acting_for.unwrap_or(OPERATOR).parse()).map_err(Error::invalid),
        }
    }

    /// The caller, as the audit trail and the idempotency keys store it.
    pub(super) fn principal(&self) -> String {
        match self {
            Self::Operator => "operator".into(),
            Self::Tenant { uid, .. } => format!("uid:{uid}"),
        }
    }

    /// Refuses a tenant that asks to act for another.
    pub(super) fn scope(&self, acting_for: Option<String>) -> Result<Scope> {
        match (self, acting_for) {
            (Self::Operator, None) => Ok(Scope::All),
            (Self::Operator, Some(tenant)) => Ok(Scope::Only(vec![tenant])),
            (Self::Tenant { name, .. }, Some(other)) if other != name.as_str() => {
                Err(Code::PermissionDenied.error(format!(
                    "you are the tenant {name}, and only root can act for another; name no other tenant, or use sudo"
                )))
            }
            (Self::Tenant { name, uid }, _) => {
                Ok(Scope::Only(vec![name.to_string(), user_tenant(*uid)]))
            }
        }
    }
}

/// A user that may call as a tenant, before the user database has been asked for its name.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum KnownUser {
    Configured(TenantId),
    /// The uid of a member of the socket's group.
    Member(u32),
}

impl KnownUser {
    pub(super) fn is(&self, caller: &Caller) -> bool {
        match (self, caller) {
            (_, Caller::Operator) => true,
            (Self::Configured(own), Caller::Tenant { name, .. }) => own == name,
            (Self::Member(own), Caller::Tenant { uid, .. }) => own == uid,
        }
    }

    /// Names the tenant. It refuses a member whose user name belongs to another tenant.
    pub(crate) async fn caller(
        self,
        uid: u32,
        tenant_table: &Live<TenantTable>,
        tenant_uids: &Arc<TenantUids>,
    ) -> Result<Caller> {
        if let Self::Configured(name) = self {
            return Ok(Caller::Tenant { name, uid });
        }
        // The user database may be on the network.
        let lookup = tokio::task::spawn_blocking(move || member_name(uid));
        let name = lookup.await.map_err(Error::internal)??;
        if name.as_str() == OPERATOR || tenant_table.get().named(name.as_str()).is_some() {
            return Err(Code::PermissionDenied.error(format!(
                "the tenant {name} exists and uid {uid} is not one of its users; ask the operator to add it to a [[tenants]] entry"
            )));
        }
        tenant_uids.admit(&name, uid).await?;
        Ok(Caller::Tenant { name, uid })
    }
}

/// A member of the socket's group is named after its user, or its uid if that is no valid tenant name.
fn member_name(uid: u32) -> Result<TenantId> {
    let user = User::from_uid(Uid::from_raw(uid)).map_err(Error::internal)?;
    let named = user.and_then(|user| user.name.parse().ok());
    named.map_or_else(|| user_tenant(uid).parse().map_err(Error::internal), Ok)
}
