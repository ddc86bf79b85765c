//! Reads `[store]`.

use std::{path::Path, time::Duration};

use super::{Invalid, Section};
use crate::storage::store::{Credentials, Encryption, S3Access, StoreConfig, StoreError};

pub(super) fn read(
    store: &Section<'_>,
    state_dir: &Path,
    retry_for: Duration,
) -> Result<StoreConfig, Invalid> {
    let local_url = format!("file://{}", state_dir.join("store").display());
    let config = StoreConfig {
        url: store.or("url", local_url)?,
        endpoint: store.optional("endpoint")?,
        region: store.optional("region")?,
        s3_access: Some(read_s3_access(store)?),
        retry_for,
    };
    if config.directory().is_some() {
        refuse_s3_keys(store, &config)?;
    }
    match config.check() {
        Ok(()) => Ok(config),
        Err(StoreError::Config { key, problem }) => {
            Err(store.invalid(key.trim_start_matches("store."), problem))
        }
        Err(error) => Err(store.invalid("url", error)),
    }
}

fn read_s3_access(store: &Section<'_>) -> Result<S3Access, Invalid> {
    let credentials = match store.or("instance_credentials", false)? {
        true => Credentials::Instance,
        false => Credentials::Keys,
    };
    let kind: Option<String> = store.optional("encryption")?;
    let encryption = match (kind.as_deref(), store.optional("kms_key_id")?) {
        (Some("sse-kms"), key_id) => Some(Encryption::Kms { key_id }),
        (Some("sse-s3"), None) => Some(Encryption::S3),
        (None, None) => None,
        (Some("sse-s3") | None, Some(_)) => {
            let problem = "this key needs encryption = \"sse-kms\"; set that, or remove it";
            return Err(store.invalid("kms_key_id", problem));
        }
        (Some(other), _) => {
            let problem = format!("{other:?} is unknown; use \"sse-s3\" or \"sse-kms\"");
            return Err(store.invalid("encryption", problem));
        }
    };
    let timeouts = Duration::from_secs(1)..=Duration::from_secs(3600);
    Ok(S3Access {
        credentials,
        virtual_hosted_style: store.optional("virtual_hosted_style")?,
        encryption,
        idle_timeout: store.within("idle_timeout", Duration::from_secs(30), timeouts)?,
    })
}

/// An operator who sets an S3 key for a local store has probably forgotten the URL.
fn refuse_s3_keys(store: &Section<'_>, config: &StoreConfig) -> Result<(), Invalid> {
    let access = config.s3_access.as_ref();
    let uses_instance = access.is_some_and(|access| access.credentials == Credentials::Instance);
    let is_virtual_hosted = access.is_some_and(|access| access.virtual_hosted_style == Some(true));
    let only_for_s3 = [
        ("endpoint", config.endpoint.is_some()),
        ("region", config.region.is_some()),
        ("instance_credentials", uses_instance),
        ("virtual_hosted_style", is_virtual_hosted),
        ("encryption", store.has("encryption")),
    ];
    let problem = "this key is only for S3; remove it, or set url to s3://bucket/prefix";
    match only_for_s3.into_iter().find(|(_, is_set)| *is_set) {
        Some((key, _)) => Err(store.invalid(key, problem)),
        None => Ok(()),
    }
}
