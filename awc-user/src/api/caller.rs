//! Who is calling, from the socket's peer credentials alone, and what they may see.

use std::{collections::HashMap, path::Path};

use nix::unistd::{Uid, User, geteuid};
use tokio::net::UnixStream;

use super::{error::ApiError, socket};
use crate::{config, observe::user_tenant, sys::peer, tenant::TenantId};

/// The operator's own tenant.
const OPERATOR_TENANT: &str = "default";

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
    pub(super) fn includes(&self, tenant: &str) -> bool {
        match self {
            Self::All => true,
            Self::Only(names) => names.iter().any(|name| name == tenant),
        }
    }
}

impl Caller {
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

pub(crate) struct Callers {
    by_uid: HashMap<u32, TenantId>,
    configured: Vec<TenantId>,
}

impl Callers {
    pub(crate) fn new(tenants: &[config::Tenant]) -> Self {
        let uids = tenants
            .iter()
            .flat_map(|tenant| tenant.uids.iter().map(|&uid| (uid, tenant.name.clone())));
        Self {
            by_uid: uids.collect(),
            configured: tenants.iter().map(|tenant| tenant.name.clone()).collect(),
        }
    }

    pub(super) async fn identify(
        &self,
        stream: &UnixStream,
        socket: &Path,
    ) -> Result<Caller, ApiError> {
        let peer = stream.peer_cred().map_err(ApiError::internal)?;
        let uid = peer.uid();
        if uid == 0 || uid == geteuid().as_raw() {
            return Ok(Caller::Operator);
        }
        if let Some(name) = self.by_uid.get(&uid).cloned() {
            return Ok(Caller::Tenant { name, uid });
        }
        let mut groups = peer::groups(stream).map_err(ApiError::internal)?;
        groups.push(peer.gid());
        let socket = socket.to_owned();
        // The user database may be on the network.
        let lookup = tokio::task::spawn_blocking(move || member_name(uid, &groups, &socket));
        let name = lookup.await.map_err(ApiError::internal)??;
        if name.as_str() == OPERATOR_TENANT || self.configured.contains(&name) {
            return Err(ApiError::permission_denied(format!(
                "the tenant {name} exists and uid {uid} is not one of its users; ask the operator to add it to a [[tenants]] entry"
            )));
        }
        Ok(Caller::Tenant { name, uid })
    }
}

/// A member of the socket's group is named after its user, or its uid if that name will not do.
fn member_name(uid: u32, groups: &[u32], socket: &Path) -> Result<TenantId, ApiError> {
    let group = socket::group_of(socket).map_err(ApiError::internal)?;
    if !groups.contains(&group) {
        return Err(ApiError::permission_denied(format!(
            "uid {uid} is not a tenant; use sudo, join the socket's group (gid {group}), or ask the operator to add it to a [[tenants]] entry"
        )));
    }
    let user = User::from_uid(Uid::from_raw(uid)).map_err(ApiError::internal)?;
    let named = user.and_then(|user| user.name.parse().ok());
    named.map_or_else(|| user_tenant(uid).parse().map_err(ApiError::internal), Ok)
}
