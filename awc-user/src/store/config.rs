//! Opens a store. No address is contacted that the settings do not name or ask for.

use std::{
    env, fmt, fs,
    os::unix::fs::{DirBuilderExt, PermissionsExt},
    path::Path,
    sync::Arc,
    time::Duration,
};

use object_store::{
    ClientOptions, ObjectStore, RetryConfig, aws::AmazonS3Builder, local::LocalFileSystem,
    path::Path as ObjectPath,
};
use tokio::sync::OnceCell;

use super::{Name, StoreError, TenantStore, error::is_out_of_space};
use crate::tenant::TenantId;

const TENANTS: &str = "tenants";

#[derive(Clone, Debug)]
pub(crate) struct StoreConfig {
    /// `file:///directory` or `s3://bucket/prefix`.
    pub url: String,
    pub endpoint: Option<String>,
    pub region: Option<String>,
    /// Required for S3.
    pub credentials: Option<Credentials>,
    /// How long transient failures are retried, except by [`TenantStore::read_pack`].
    pub retry_for: Duration,
}

impl StoreConfig {
    /// Where a local store lies, and so which volume's reserve its writes must respect.
    pub(crate) fn directory(&self) -> Option<&Path> {
        let path = Path::new(self.url.strip_prefix("file://")?);
        path.is_absolute().then_some(path)
    }

    /// Validates all but the credentials, which only the running daemon need have. Creates nothing.
    pub(crate) fn check(&self) -> Result<(), StoreError> {
        if self.directory().is_none() {
            return Store::open(&Self {
                credentials: Some(Credentials::Keys {
                    id: "unused".into(),
                    secret: "unused".into(),
                    token: None,
                }),
                ..self.clone()
            })
            .map(drop);
        }
        let only_for_s3 = [
            ("store.endpoint", self.endpoint.is_some()),
            ("store.region", self.region.is_some()),
            (
                "store.instance_credentials",
                matches!(self.credentials, Some(Credentials::Instance)),
            ),
        ];
        match only_for_s3.into_iter().find(|(_, is_set)| *is_set) {
            Some((key, _)) => Err(invalid(
                key,
                "is only for S3; remove it, or set url to s3://bucket/prefix",
            )),
            None => Ok(()),
        }
    }
}

#[derive(Clone)]
pub(crate) enum Credentials {
    Keys {
        id: String,
        secret: String,
        token: Option<String>,
    },
    /// The role of the instance, container or pod, which means asking a metadata service.
    Instance,
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(hidden)")
    }
}

impl Credentials {
    pub(crate) fn from_env() -> Option<Self> {
        let get = |name| env::var(name).ok().filter(|value| !value.is_empty());
        Some(Self::Keys {
            id: get("AWS_ACCESS_KEY_ID")?,
            secret: get("AWS_SECRET_ACCESS_KEY")?,
            token: get("AWS_SESSION_TOKEN"),
        })
    }
}

#[derive(Clone)]
pub(crate) struct Store {
    objects: Arc<dyn ObjectStore>,
    location: Arc<str>,
    prefix: ObjectPath,
    retry_for: Duration,
    conditions: Arc<OnceCell<()>>,
}

impl Store {
    /// Creates a local store's directory. Sends no request, so it works while S3 is down.
    pub(crate) fn open(config: &StoreConfig) -> Result<Self, StoreError> {
        let (objects, prefix) = match (config.directory(), config.url.strip_prefix("s3://")) {
            (Some(directory), _) => (local(directory)?, ""),
            (None, Some(rest)) => {
                let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
                (s3(bucket, config)?, prefix)
            }
            _ => {
                return Err(invalid(
                    "store.url",
                    "use file:///directory or s3://bucket/prefix",
                ));
            }
        };
        let prefix = ObjectPath::parse(prefix).map_err(|error| invalid("store.url", error))?;
        Ok(Self {
            objects,
            location: config.url.as_str().into(),
            prefix,
            retry_for: config.retry_for,
            conditions: Arc::default(),
        })
    }

    pub(crate) fn tenant(&self, tenant: &TenantId) -> TenantStore {
        TenantStore {
            objects: self.objects.clone(),
            root: self.prefix.clone(),
            location: self.location.clone(),
            prefix: self.prefix.clone().join(TENANTS).join(tenant.as_str()),
            retry_for: self.retry_for,
            conditions: self.conditions.clone(),
        }
    }
}

fn invalid(key: &'static str, problem: impl fmt::Display) -> StoreError {
    StoreError::Config {
        key,
        problem: problem.to_string(),
    }
}

fn local(path: &Path) -> Result<Arc<dyn ObjectStore>, StoreError> {
    // This mode is all that keeps tenants from reading each other's packs. The directory above
    // may be the operator's, and open to all.
    let tenants = path.join(TENANTS);
    (fs::DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(&tenants))
    .and_then(|()| fs::set_permissions(&tenants, fs::Permissions::from_mode(0o700)))
    .map_err(|error| match is_out_of_space(&error) {
        true => StoreError::Full {
            object: "its directory".into(),
        },
        false => invalid("store.url", format!("cannot create {tenants:?}: {error}")),
    })?;
    let files =
        LocalFileSystem::new_with_prefix(path).map_err(|error| invalid("store.url", error))?;
    Ok(Arc::new(files.with_fsync(true)))
}

fn s3(bucket: &str, config: &StoreConfig) -> Result<Arc<dyn ObjectStore>, StoreError> {
    // The client panics on a request whose URL does not parse, so its parts are checked here.
    let is_label = |text: &str| text.parse::<Name>().is_ok();
    if !is_label(bucket) {
        return Err(invalid(
            "store.url",
            format!("{bucket:?} is not a bucket name"),
        ));
    }
    let mut builder = match &config.credentials {
        Some(Credentials::Keys { id, secret, token }) => {
            if !id
                .chars()
                .chain(token.iter().flat_map(|t| t.chars()))
                .all(|c| c.is_ascii_graphic())
            {
                let problem =
                    "it or AWS_SESSION_TOKEN holds a space, a line ending or non-ASCII text";
                return Err(invalid("AWS_ACCESS_KEY_ID", problem));
            }
            let keys = AmazonS3Builder::new()
                .with_access_key_id(id)
                .with_secret_access_key(secret);
            token.iter().fold(keys, AmazonS3Builder::with_token)
        }
        Some(Credentials::Instance) => AmazonS3Builder::from_env(),
        None => {
            let problem = "S3 needs AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or store.instance_credentials = true";
            return Err(invalid("store.url", problem));
        }
    };
    let mut client = ClientOptions::new();
    if let Some(endpoint) = &config.endpoint {
        let plain = endpoint.starts_with("http://");
        let parses =
            reqwest::Url::parse(endpoint).is_ok() && endpoint.parse::<hyper::Uri>().is_ok();
        if !(parses && (plain || endpoint.starts_with("https://"))) {
            return Err(invalid(
                "store.endpoint",
                "use a URL such as https://host:port",
            ));
        }
        client = client
            .with_allow_http(plain)
            .with_no_system_certificates(plain);
        builder = builder.with_endpoint(endpoint);
    }
    if let Some(region) = &config.region {
        if !is_label(region) {
            return Err(invalid(
                "store.region",
                format!("{region:?} is not a region"),
            ));
        }
        builder = builder.with_region(region);
    }
    // An error only means that a provider is installed already.
    #[expect(
        deprecated,
        reason = "ring has no post-quantum key exchange, but builds far faster than aws-lc"
    )]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let built = builder
        .with_bucket_name(bucket)
        .with_disable_bulk_delete(true)
        .with_client_options(client)
        // Hidden retries would hold a fetch permit while they sleep.
        .with_retry(RetryConfig {
            max_retries: 0,
            ..RetryConfig::default()
        })
        .build();
    Ok(Arc::new(
        built.map_err(|error| invalid("store.url", error))?,
    ))
}
