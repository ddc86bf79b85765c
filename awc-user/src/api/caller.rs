//! Who is calling, from the socket's peer credentials alone, and what they may see.

use std::{path::Path, sync::Arc};

use nix::unistd::{Uid, User};
use tokio::net::{UnixStream, unix::UCred};

use super::{Members, error::ApiError, socket};
use crate::{config::Roster, disks::observe::user_tenant, live::Live, tenant::TenantId};
use awc_protocol::OPERATOR;
use awc_sys::peer;

#[derive(Clone, Debug)]
pub(crate) enum Caller {
    /// Root, or the user that the daemon runs as.
    Operator,
    Tenant {
        name: TenantId,
        uid: u32,
    },
}

/// The rows of the accounting that a request may see.
#[derive(Clone, Debug)]
pub(super) enum Scope {
    All,
    Only(Vec<String>),
}

impl Scope {
    /// Whether what this tenant has made may be seen.
    pub(super) fn owns(&self, tenant: &TenantId) -> bool {
        match self {
            Self::All => true,
            Self::Only(names) => names.first().is_some_and(|own| own == tenant.as_str()),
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
    /// The tenant that owns what a request makes. `scope` has checked `acting_for` already.
    pub(super) fn tenant(&self, acting_for: Option<&str>) -> Result<TenantId, ApiError> {
        match self {
            Self::Tenant { name, .. } => Ok(name.clone()),
            Self::Operator => (acting_for.unwrap_or(OPERATOR).parse()).map_err(ApiError::invalid),
        }
    }

    /// Who it is, as records store it.
    pub(super) fn principal(&self) -> String {
        match self {
            Self::Operator => "operator".into(),
            Self::Tenant { uid, .. } => format!("uid:{uid}"),
        }
    }

    /// `acting_for` is the tenant that the request names.
    pub(super) fn scope(&self, acting_for: Option<String>) -> Result<Scope, ApiError> {
        match (self, acting_for) {
            (Self::Operator, None) => Ok(Scope::All),
            (Self::Operator, Some(tenant)) => Ok(Scope::Only(vec![tenant])),
            (Self::Tenant { name, .. }, Some(other)) if other != name.as_str() => {
                Err(ApiError::permission_denied(format!(
                    "you are the tenant {name}, and only root can act for another; leave out --tenant"
                )))
            }
            (Self::Tenant { name, uid }, _) => {
                Ok(Scope::Only(vec![name.to_string(), user_tenant(*uid)]))
            }
        }
    }
}

/// What the credentials say at once, before the user database has been asked.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Peer {
    Configured(TenantId),
    /// In the socket's group.
    Member(u32),
}

impl Peer {
    pub(super) fn is(&self, caller: &Caller) -> bool {
        match (self, caller) {
            (_, Caller::Operator) => true,
            (Self::Configured(own), Caller::Tenant { name, .. }) => own == name,
            (Self::Member(own), Caller::Tenant { uid, .. }) => own == uid,
        }
    }
}

pub(super) struct Callers {
    pub roster: Live<Roster>,
    pub members: Arc<Members>,
}

impl Callers {
    /// Turns away whoever is not a tenant.
    pub(super) fn recognise(
        &self,
        stream: &UnixStream,
        peer: UCred,
        socket: &Path,
    ) -> Result<Peer, ApiError> {
        let uid = peer.uid();
        if let Some(tenant) = self.roster.get().of_user(uid) {
            return Ok(Peer::Configured(tenant.name.clone()));
        }
        let group = socket::group_of(socket).map_err(ApiError::internal)?;
        let groups = peer::groups(stream).map_err(ApiError::internal)?;
        if peer.gid() != group && !groups.contains(&group) {
            let join = match group {
                0 => "join the group awc, which must exist when awcd starts".to_owned(),
                _ => format!("join the socket's group (gid {group})"),
            };
            return Err(ApiError::permission_denied(format!(
                "uid {uid} is not a tenant; use sudo, {join}, or ask the operator to add it to a [[tenants]] entry"
            )));
        }
        Ok(Peer::Member(uid))
    }

    pub(super) async fn name(&self, peer: Peer, uid: u32) -> Result<Caller, ApiError> {
        if let Peer::Configured(name) = peer {
            return Ok(Caller::Tenant { name, uid });
        }
        // The user database may be on the network.
        let lookup = tokio::task::spawn_blocking(move || member_name(uid));
        let name = lookup.await.map_err(ApiError::internal)??;
        if name.as_str() == OPERATOR || self.roster.get().named(name.as_str()).is_some() {
            return Err(ApiError::permission_denied(format!(
                "the tenant {name} exists and uid {uid} is not one of its users; ask the operator to add it to a [[tenants]] entry"
            )));
        }
        self.members.admit(&name, uid).await?;
        Ok(Caller::Tenant { name, uid })
    }
}

/// A member of the socket's group is named after its user, or its uid if that name will not do.
fn member_name(uid: u32) -> Result<TenantId, ApiError> {
    let user = User::from_uid(Uid::from_raw(uid)).map_err(ApiError::internal)?;
    let named = user.and_then(|user| user.name.parse().ok());
    named.map_or_else(|| user_tenant(uid).parse().map_err(ApiError::internal), Ok)
}
