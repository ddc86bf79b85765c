//! Unmounting and deleting. Nothing is ever detached lazily, and an upper is deleted only on
//! request or when the store holds all of it, once the kernel has shown that no overlay has it.

use std::{fs, io::ErrorKind, os::fd::AsFd, path::Path, sync::Arc};

use super::{Error, State, Summary, Workspace, Workspaces, cleanup::Fate, record::WorkspaceId};
use crate::{storage::store::Name, tenant::TenantId};
use awc_snapshot::Effort;
use awc_sys::{
    apart::with_own_descriptors,
    mounts::{Mount, MountTable},
    overlay::{self, EndWatch},
    unmount::unmount,
};

impl Workspaces {
    /// Keeps the changes. A workspace that is not mounted stays so.
    pub(crate) fn unmount(&self, tenant: &TenantId, name: &Name) -> Result<Summary, Error> {
        let workspace = self.find(tenant, name)?;
        let _turn = workspace.take_turn()?;
        if workspace.state.lock().slot.is_some() {
            self.release(&workspace)?;
            // The janitor tries again.
            drop(self.release_lease(&workspace));
            tracing::info!(%tenant, workspace = %name, "unmounted");
        }
        Ok(self.summarise(&workspace, &MountTable::read()?))
    }

    /// Unmounts and deletes. Returns whether changes were discarded.
    pub(crate) fn remove(
        &self,
        tenant: &TenantId,
        name: &Name,
        discard: bool,
    ) -> Result<bool, Error> {
        let discarded = match self.find(tenant, name) {
            Ok(workspace) => {
                let _turn = workspace.take_turn()?;
                self.delete(&workspace, discard, Fate::Ends)?
            }
            Err(_) => {
                let store = self
                    .runtime
                    .block_on(self.repository.tenant_store(tenant))?;
                self.briefly(store.chain(name).remove())?;
                false
            }
        };
        tracing::info!(%tenant, workspace = %name, discarded, "removed");
        Ok(discarded)
    }

    pub(super) fn delete(
        &self,
        workspace: &Arc<Workspace>,
        discard: bool,
        fate: Fate,
    ) -> Result<bool, Error> {
        let check = || match workspace.has_changes(Effort::Proof)? {
            true if !discard => Err(Error::Unsaved(workspace.name.clone())),
            changed => Ok(changed),
        };
        // First so that a refusal leaves it mounted, and again when nobody can write any more.
        check()?;
        if !discard {
            self.check_replaceable(workspace, fate)?;
        }
        self.release(workspace)?;
        let changed = check()?;
        self.detach_all(workspace);
        self.delete_home(workspace, fate)?;

        let key = (workspace.tenant.clone(), workspace.name.clone());
        let mut table = self.table.lock();
        // The name has been free since the directory went.
        if (table.get(&key)).is_some_and(|listed| Arc::ptr_eq(listed, workspace)) {
            table.remove(&key);
        }
        *workspace.state.lock() = State::default();
        self.containment.delist(&workspace.tenant);
        Ok(changed)
    }

    /// Succeeds only if no overlay has the upper afterwards. Until then it keeps its slot and its
    /// lower, which whoever still uses it needs.
    pub(super) fn release(&self, workspace: &Workspace) -> Result<(), Error> {
        if !workspace.state.lock().is_idle {
            let has_ended = self.take_down(workspace, true)?;
            workspace.state.lock().is_idle = has_ended;
        }
        if workspace.state.lock().intent.is_some() {
            workspace.home.set_intent(None)?;
            workspace.state.lock().intent = None;
            self.let_go(workspace);
        }
        let is_in_use = || match workspace.home.upper() {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            upper => overlay::is_in_use(upper?.as_fd()),
        };
        let is_idle = workspace.state.lock().is_idle;
        if !is_idle && is_in_use().map_err(Error::Overlay)? {
            let error = Error::Lingering(workspace.name.clone());
            workspace.state.lock().problem = Some(error.to_string());
            return Err(error);
        }
        let mut state = workspace.state.lock();
        (state.slot, state.lower, state.problem) = (None, None, None);
        (state.inherited, state.is_idle) = (None, true);
        Ok(())
    }

    /// Removes every mount of it in our namespace, bind mounts first. If asked to `watch`,
    /// returns whether the overlay was seen to end.
    pub(super) fn take_down(&self, workspace: &Workspace, watch: bool) -> Result<bool, Error> {
        let Ok(record) = &workspace.record else {
            return Ok(false);
        };
        let source = record.id.source();
        with_own_descriptors(|| {
            let mut end = None;
            loop {
                let table = MountTable::read()?;
                let Some(mount) = table.overlays(&source).last() else {
                    break;
                };
                let unmounted = unmount(mount, |root| {
                    // Watching any other directory could wait for the lower.
                    if watch && end.is_none() && mount.root == Path::new("/") {
                        end = EndWatch::on(root).ok();
                    }
                });
                unmounted.map_err(|error| Error::Busy {
                    name: workspace.name.clone(),
                    users: match error.kind() {
                        ErrorKind::ResourceBusy => self.users_of(record.id, mount, &table),
                        _ => format!("cannot unmount {}: {error}", mount.point.display()),
                    },
                })?;
            }
            // This also detaches the copies that other namespaces inherited. Left, it does no harm.
            let _ = fs::remove_dir(self.layout.mount_point(&workspace.tenant, record.id));
            Ok(end.is_some_and(EndWatch::has_ended))
        })?
    }

    fn users_of(&self, id: WorkspaceId, mount: &Mount, table: &MountTable) -> String {
        let cgroups = self.cgroups.lock().clone();
        let commands = cgroups.map_or(0, |cgroups| cgroups.of(id).len());
        let point = mount.point.display();
        match table.0.iter().find(|inner| inner.parent == mount.id) {
            Some(inner) => format!("{} is mounted inside it", inner.point.display()),
            None if commands > 0 => format!(
                "commands from `awc run` that have not ended: {commands}; see `fuser -vm {point}`"
            ),
            None => format!(
                "a process has a file or its working directory there; see `fuser -vm {point}`"
            ),
        }
    }
}

impl Workspace {
    /// Without a record that can be read, there is no telling, so it has.
    pub(super) fn has_changes(&self, effort: Effort) -> Result<bool, Error> {
        match &self.record {
            _ if self.home.is_condemned() => Ok(false),
            Ok(record) => self.has_unsaved(record, effort),
            Err(_) => Ok(true),
        }
    }
}
