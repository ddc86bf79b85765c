//! What a deleted upper still owes the store: its lease and its pins. A debt is an empty file beside
//! the workspaces, made before the deletion, so it needs no block and outlasts a crash or an outage.

use std::{
    fmt,
    fs::{self, File},
    io,
    path::PathBuf,
    str::FromStr,
    sync::Arc,
};

use super::{Error, Workspace, Workspaces};
use crate::{
    store::{Lease, Name, SnapshotId, StoreError, Token},
    tenant::TenantId,
};

/// What becomes of a workspace whose upper here is deleted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fate {
    Ends,
    /// It can be resumed from its head.
    Stays,
}

#[derive(Clone, PartialEq, Eq)]
pub(super) struct Note {
    fate: Fate,
    token: Token,
    base: SnapshotId,
    name: Name,
}

#[derive(Clone)]
pub(super) struct Debt {
    tenant: TenantId,
    note: Note,
    /// The upper's own, if this process had it. It knows what cannot be in flight.
    lease: Option<Arc<Lease>>,
}

impl fmt::Display for Note {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fate = match self.fate {
            Fate::Ends => "ends",
            Fate::Stays => "stays",
        };
        write!(f, ".{fate}-{}-{}-{}", self.token, self.base, self.name)
    }
}

impl FromStr for Note {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let [fate, token, base, name] = Vec::from_iter(text.splitn(4, '-'))[..] else {
            return Err(());
        };
        Ok(Self {
            fate: match fate {
                ".ends" => Fate::Ends,
                ".stays" => Fate::Stays,
                _ => return Err(()),
            },
            token: token.parse().map_err(drop)?,
            base: base.parse().map_err(drop)?,
            name: name.parse().map_err(drop)?,
        })
    }
}

impl Workspaces {
    /// Deletes the workspace's directory, and only then lets go of its pins.
    pub(super) fn delete_home(&self, workspace: &Workspace, fate: Fate) -> Result<(), Error> {
        let Ok(record) = &workspace.record else {
            return Ok(workspace.home.delete()?);
        };
        let debt = Debt {
            tenant: workspace.tenant.clone(),
            note: Note {
                fate,
                token: record.token(),
                base: record.snapshot(),
                name: workspace.name.clone(),
            },
            lease: workspace.tenure.opened(),
        };
        let noted = File::create(self.file_of(&debt));
        workspace.home.delete()?;
        // A filesystem with no room even for that may have some now.
        if let Err(error) = noted.or_else(|_| File::create(self.file_of(&debt))) {
            tracing::warn!(%error, "a restart now would leave a deleted upper's pin in the store");
        }
        self.debts.lock().push(debt.clone());
        if self.briefly(self.pay(&debt)).is_err() {
            self.chores.notify_one();
        }
        Ok(())
    }

    /// Once the table has been read. A note whose upper is still there was never owed.
    pub(super) fn load_debts(&self) -> io::Result<()> {
        for (tenant, note) in self.layout.files::<Note>()? {
            let namesake = self.find(&tenant, &note.name).ok();
            let namesake = namesake.filter(|found| !found.home.is_condemned());
            let debt = Debt {
                tenant,
                note,
                lease: None,
            };
            match namesake.as_ref().map(|found| &found.record) {
                Some(Ok(record)) if record.token() == debt.note.token => {
                    drop(fs::remove_file(self.file_of(&debt)))
                }
                Some(Err(_)) => {}
                _ => self.debts.lock().push(debt),
            }
        }
        Ok(())
    }

    /// So that an earlier upper here does not keep a new one from its lease.
    pub(super) fn pay_debts_of(&self, tenant: &TenantId, name: &Name) -> Result<(), StoreError> {
        let mut debts = self.debts.lock().clone();
        debts.retain(|debt| debt.tenant == *tenant && debt.note.name == *name);
        debts
            .iter()
            .try_for_each(|debt| self.runtime.block_on(self.pay(debt)))
    }

    pub(super) async fn pay(&self, debt: &Debt) -> Result<(), StoreError> {
        let Debt {
            tenant,
            note,
            lease,
        } = debt;
        let lease = match lease {
            Some(lease) => lease.clone(),
            None => Arc::new(
                self.notary
                    .open(tenant, &note.name, note.token, note.base)
                    .await?
                    .found(),
            ),
        };
        lease.leave(note.fate == Fate::Ends).await?;
        self.debts.lock().retain(|other| other.note != *note);
        // If it stays, the next start pays again, which does no harm.
        drop(fs::remove_file(self.file_of(debt)));
        Ok(())
    }

    fn file_of(&self, debt: &Debt) -> PathBuf {
        self.layout.homes(&debt.tenant).join(debt.note.to_string())
    }
}
