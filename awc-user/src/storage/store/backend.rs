//! The operations that a directory and a bucket carry out differently.

use std::sync::Arc;

use object_store::{Error, GetOptions, GetResult, PutMode, PutPayload, Result, path::Path};

use super::{GcReport, StoreError, TenantStore, directory::Directory, s3::Bucket};

#[derive(Clone)]
pub(super) enum Backend {
    Directory(Arc<Directory>),
    Bucket(Arc<Bucket>),
    #[cfg(test)]
    Memory,
}

impl TenantStore {
    pub(super) fn bucket(&self) -> Option<&Bucket> {
        match &self.backend {
            Backend::Bucket(bucket) => Some(bucket),
            _ => None,
        }
    }

    /// Reads an object. Older Ceph answers 403 for a missing key if the right to list is limited
    /// to a prefix. A 403 becomes `NotFound` only if a listing succeeds and does not show the key.
    pub(super) async fn get(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        let reply = self.objects.get_opts(path, options.clone()).await;
        let (Err(Error::PermissionDenied { .. }), Some(bucket)) = (&reply, self.bucket()) else {
            return reply;
        };
        match bucket.lists(path).await {
            Ok(false) => Err(Error::NotFound {
                path: path.to_string(),
                source: "a listing does not show it".into(),
            }),
            // The object may have been created since the first read.
            Ok(true) => self.objects.get_opts(path, options).await,
            Err(error) if super::error::is_retryable(&error) => Err(error),
            Err(_) => reply,
        }
    }

    /// Writes an object, and returns the version that the store gave it, if any.
    pub(super) async fn write(
        &self,
        path: &Path,
        payload: PutPayload,
        mode: PutMode,
    ) -> Result<Option<String>> {
        if let Backend::Directory(directory) = &self.backend {
            return directory.put(path, payload, mode).await.map(|()| None);
        }
        let written = self.objects.put_opts(path, payload, mode.into()).await?;
        Ok(written.version)
    }

    /// The last step of a collection. In a directory it removes the tenant's abandoned staging
    /// files. For a bucket it reports whether deleting frees no space.
    pub(super) async fn finish_collection(
        &self,
        mut report: GcReport,
        dry_run: bool,
    ) -> Result<GcReport, StoreError> {
        if let Backend::Directory(directory) = &self.backend {
            let swept = directory.sweep(&self.prefix, dry_run).await;
            let swept = swept.map_err(|error| StoreError::classify(&self.prefix, error))?;
            report.staging_files = swept.files;
            report.bytes += swept.bytes;
        }
        report.is_versioned = self.bucket().is_some_and(Bucket::is_versioned);
        Ok(report)
    }
}
