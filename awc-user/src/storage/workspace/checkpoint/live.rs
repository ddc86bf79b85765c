//! A workspace as `export`, `diff` and `log` read it. They take no turn and write nothing.

use super::SAVED;
use crate::{
    storage::{
        repository::Live,
        store::Name,
        workspace::{Error, Workspaces},
    },
    tenant::TenantId,
};

impl Workspaces {
    pub(crate) fn live(&self, tenant: &TenantId, name: &Name) -> Result<Live, Error> {
        let workspace = self.find(tenant, name)?;
        if workspace.home.is_condemned() {
            return Err(Error::Condemned(name.clone()));
        }
        let (home, record) = (&workspace.home, workspace.record()?);
        // An export does not use the last checkpoint, and must not fail for want of it.
        let saved = home.checkpoint(SAVED, record).unwrap_or_default();
        let (upper, base) = (home.read_upper(record)?, record.manifest.clone());
        let id = record.id;
        Ok(Live {
            upper,
            last: saved.map_or_else(|| base.clone(), |saved| saved.head.manifest),
            base,
            // A deletion renames the record first.
            is_intact: Box::new(move || {
                workspace.home.record().is_ok_and(|record| record.id == id)
            }),
        })
    }
}
