//! One tenant's store in a temporary directory, for the fuzz targets.

use std::{fs, path::PathBuf};

use tempfile::TempDir;
use tokio::runtime::{Builder, Runtime};

use crate::{
    config::Config,
    storage::store::{IfTaken, Store, TenantStore, Upload},
};
use awc_snapshot::{Error, Imported, Limits, import};

const TENANT: &str = "fuzz";

pub(crate) struct ScratchStore {
    pub runtime: Runtime,
    pub store: TenantStore,
    directory: TempDir,
}

impl ScratchStore {
    pub(crate) fn new() -> Self {
        let directory = TempDir::new().unwrap();
        let toml = format!("store.url = 'file://{}'", directory.path().display());
        let store = Store::open(&Config::parse(&toml).unwrap().repository.store).unwrap();
        let runtime = Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build();
        Self {
            runtime: runtime.unwrap(),
            store: store.tenant(&TENANT.parse().unwrap()).without_retries(),
            directory,
        }
    }

    /// Publishes a tar as the snapshot `base`.
    pub(crate) fn import(&self, tar: &[u8]) -> Result<Imported, Error> {
        self.upload(|upload| import(tar, upload, Limits::default()))
    }

    /// Gives `write` an upload that is named `base`.
    pub(crate) fn upload<T>(
        &self,
        write: impl FnOnce(Upload<'_>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let (name, mut allow) = ("base".parse().unwrap(), |_| Ok(()));
        let runtime = self.runtime.handle();
        write(Upload::begin(
            &self.store,
            runtime,
            name,
            IfTaken::Replace,
            &mut allow,
        )?)
    }

    /// The files of the tenant's objects beneath `prefix`, such as `packs`, in name order.
    pub(crate) fn files(&self, prefix: &str) -> Vec<PathBuf> {
        let directory = self
            .directory
            .path()
            .join("tenants")
            .join(TENANT)
            .join(prefix);
        let entries = fs::read_dir(directory).into_iter().flatten();
        let mut files = Vec::from_iter(entries.map(|entry| entry.unwrap().path()));
        files.sort();
        files
    }

    /// Deletes what imports have written, so that the store does not grow with each input.
    pub(crate) fn delete_snapshots(&self) {
        for file in ["names", "uploads", "snapshots", "packs"]
            .map(|prefix| self.files(prefix))
            .concat()
        {
            fs::remove_file(file).unwrap();
        }
    }
}
