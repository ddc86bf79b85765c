//! The `[[tenants]]` entries. A name, a cgroup or a uid belongs to one of them at most.

use std::{collections::HashMap, path::PathBuf};

use super::{
    admission::{API_RATE_KEYS, read_rate},
    section::{Invalid, Section},
    values::CgroupPath,
};
use crate::{quota::Rate, tenant::TenantId};

#[derive(Clone, Debug)]
pub(crate) struct Tenant {
    pub name: TenantId,
    pub cgroups: Vec<PathBuf>,
    /// The API callers who are this tenant.
    pub uids: Vec<u32>,
    pub api_rate: Rate,
}

pub(super) fn read(root: &Section<'_>, api_rate: &Rate) -> Result<Vec<Tenant>, Invalid> {
    let mut tenants = Vec::new();
    let mut owners = HashMap::new();
    for (index, entry) in root.list("tenants")?.iter().enumerate() {
        let cgroups: Vec<CgroupPath> = entry.or("cgroups", Vec::new())?;
        let tenant = Tenant {
            name: entry.required("name")?,
            cgroups: cgroups.into_iter().map(|cgroup| cgroup.0).collect(),
            uids: entry.or("uids", Vec::new())?,
            api_rate: read_rate(entry, API_RATE_KEYS, api_rate)?,
        };
        if tenant.uids.contains(&0) {
            return Err(entry.invalid("uids", "root is always the operator; remove 0"));
        }
        let claims = [("name", tenant.name.to_string())]
            .into_iter()
            .chain(
                tenant
                    .cgroups
                    .iter()
                    .map(|path| ("cgroups", format!("{path:?}"))),
            )
            .chain(tenant.uids.iter().map(|uid| ("uids", uid.to_string())));
        for (key, value) in claims {
            let owner = *owners.entry((key, value.clone())).or_insert(index);
            if owner != index {
                let problem = format!("{value} is in tenants[{owner}] too; keep it in one entry");
                return Err(entry.invalid(key, problem));
            }
        }
        tenants.push(tenant);
    }
    Ok(tenants)
}
