//! Reads the `[[tenants]]` entries. A name, a cgroup or a uid can be in only one entry.

use std::{collections::HashMap, path::PathBuf};

use super::{
    Invalid, Section,
    admission::{API_RATE_KEYS, read_rate},
    policies::refuse_freeze_with_protect,
    values::CgroupPath,
};
use crate::{quota::Rate, tenant::TenantId};

#[derive(Clone, Debug)]
pub(crate) struct Tenant {
    pub name: TenantId,
    pub cgroups: Vec<PathBuf>,
    /// The users who call the API as this tenant.
    pub uids: Vec<u32>,
    pub api_rate: Rate,
    /// Whether the daemon may freeze the processes in `cgroups`.
    pub freeze: bool,
    /// Whether the daemon must never freeze the tenant.
    pub protect: bool,
}

/// The configured tenants in the order of the file, with indexes by name and by uid.
#[derive(Debug)]
pub(crate) struct TenantTable {
    pub entries: Vec<Tenant>,
    by_name: HashMap<TenantId, usize>,
    by_uid: HashMap<u32, usize>,
    /// The rate limit of a tenant that has no entry.
    api_rate: Rate,
}

impl TenantTable {
    pub(super) fn new(entries: Vec<Tenant>, api_rate: Rate) -> Self {
        let (mut by_name, mut by_uid) = (HashMap::new(), HashMap::new());
        for (index, tenant) in entries.iter().enumerate() {
            by_name.insert(tenant.name.clone(), index);
            by_uid.extend(tenant.uids.iter().map(|&uid| (uid, index)));
        }
        Self {
            entries,
            by_name,
            by_uid,
            api_rate,
        }
    }

    pub(crate) fn named(&self, name: &str) -> Option<&Tenant> {
        self.entries.get(*self.by_name.get(name)?)
    }

    pub(crate) fn of_user(&self, uid: u32) -> Option<&Tenant> {
        self.entries.get(*self.by_uid.get(&uid)?)
    }

    pub(crate) fn api_rate(&self, tenant: &TenantId) -> &Rate {
        (self.named(tenant.as_str())).map_or(&self.api_rate, |entry| &entry.api_rate)
    }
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
            freeze: entry.or("freeze", false)?,
            protect: entry.or("protect", false)?,
        };
        refuse_freeze_with_protect(entry, tenant.freeze, tenant.protect)?;
        let is_pattern = |path: &&PathBuf| path.to_string_lossy().contains(['*', '?']);
        if let Some(pattern) = tenant.cgroups.iter().find(is_pattern) {
            let problem = format!(
                "{pattern:?} is a pattern, and a tenant's cgroups are exact paths; move it to the `cgroups` of a [[policies]] entry, which makes each match a tenant of its own"
            );
            return Err(entry.invalid("cgroups", problem));
        }
        if tenant.uids.contains(&0) {
            return Err(entry.invalid("uids", "root is always the operator; remove 0"));
        }
        let mut claims = vec![("name", tenant.name.to_string())];
        claims.extend((tenant.cgroups.iter()).map(|path| ("cgroups", format!("{path:?}"))));
        claims.extend(tenant.uids.iter().map(|uid| ("uids", uid.to_string())));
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
