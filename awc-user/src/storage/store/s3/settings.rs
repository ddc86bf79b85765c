//! Combines the config file with the `AWS_*` variables. Where both give a setting, the file wins.

use std::{collections::BTreeMap, env, time::Duration};

use object_store::{
    ClientOptions,
    aws::{AmazonS3Builder, AmazonS3ConfigKey},
};
use reqwest::Url;

use crate::storage::store::{Name, StoreConfig, StoreError, config::invalid};

/// In order of precedence.
const ENDPOINT_VARIABLES: [&str; 3] = ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"];
const REGION_VARIABLES: [&str; 2] = ["AWS_REGION", "AWS_DEFAULT_REGION"];

/// How requests to a bucket are signed and sent.
#[derive(Clone, Debug)]
pub(crate) struct S3Access {
    pub credentials: Credentials,
    /// Whether the bucket's name goes in the host name instead of the path.
    pub virtual_hosted_style: Option<bool>,
    pub encryption: Option<Encryption>,
    /// How long a request may go without sending or receiving anything.
    pub idle_timeout: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Credentials {
    /// `AWS_ACCESS_KEY_ID`, `AWS_SECRET_ACCESS_KEY` and perhaps `AWS_SESSION_TOKEN`.
    Keys,
    /// The role of the instance, container or pod, which means asking a metadata service.
    Instance,
}

/// The server-side encryption that each write asks for.
#[derive(Clone, Debug)]
pub(crate) enum Encryption {
    S3,
    /// With no key id, the server uses the account's default key.
    Kms {
        key_id: Option<String>,
    },
}

/// The `AWS_*` variables that are set and not empty. They include secrets, so they are not `Debug`.
pub(in crate::storage::store) struct Variables(BTreeMap<String, String>);

impl Variables {
    pub(in crate::storage::store) fn from_env() -> Self {
        let text = env::vars_os()
            .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        Self::new(text)
    }

    /// Keys that no server knows, and no other variable.
    pub(in crate::storage::store) fn placeholder_keys() -> Self {
        Self::new([
            ("AWS_ACCESS_KEY_ID", "unused"),
            ("AWS_SECRET_ACCESS_KEY", "unused"),
        ])
    }

    pub(super) fn new<T: Into<String>>(all: impl IntoIterator<Item = (T, T)>) -> Self {
        let all = (all.into_iter()).map(|(name, value)| (name.into(), value.into()));
        let mut all: BTreeMap<String, String> = all.collect();
        all.retain(|name, value| name.starts_with("AWS_") && !value.is_empty());
        Self(all)
    }

    fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    /// The value of the config key, or else of the first of the variables that is set. It comes
    /// with the name of its source, for an error message.
    fn choose<'a>(
        &'a self,
        (key, configured): (&'static str, &'a Option<String>),
        names: &[&'static str],
    ) -> Option<(&'static str, &'a str)> {
        let from_variable = || names.iter().find_map(|&name| Some((name, self.get(name)?)));
        (configured.as_deref().map(|value| (key, value))).or_else(from_variable)
    }
}

pub(super) struct Resolved {
    pub builder: AmazonS3Builder,
    pub options: ClientOptions,
    pub idle_timeout: Duration,
}

/// Checks each setting, because the client panics on a request whose URL or headers do not parse.
pub(super) fn resolve(
    bucket: &str,
    config: &StoreConfig,
    variables: &Variables,
) -> Result<Resolved, StoreError> {
    let is_label = |text: &str| text.parse::<Name>().is_ok();
    if !is_label(bucket) {
        let problem = format!("{bucket:?} is not a bucket name");
        return Err(invalid("store.url", problem));
    }
    let access = config.s3_access.as_ref().ok_or_else(no_credentials)?;
    let mut builder = match access.credentials {
        Credentials::Keys => with_keys(variables)?,
        Credentials::Instance => with_role(variables, access),
    }
    .with_bucket_name(bucket);

    let region = variables.choose(("store.region", &config.region), &REGION_VARIABLES);
    if let Some((source, region)) = region {
        if !is_label(region) {
            return Err(invalid(source, format!("{region:?} is not a region")));
        }
        builder = builder.with_region(region);
    }
    if let Some(is_virtual) = access.virtual_hosted_style {
        builder = builder.with_virtual_hosted_style_request(is_virtual);
    }
    let mut options = ClientOptions::new();
    let endpoint = variables.choose(("store.endpoint", &config.endpoint), &ENDPOINT_VARIABLES);
    if let Some((source, endpoint)) = endpoint {
        let url = parse_endpoint(source, endpoint)?;
        let is_plain = url.scheme() == "http";
        options = (options.with_allow_http(is_plain)).with_no_system_certificates(is_plain);
        let endpoint = match access.virtual_hosted_style {
            Some(true) => with_bucket_in_host(url, bucket)?,
            _ => endpoint.to_owned(),
        };
        // The client prefers this key to its other key for an endpoint.
        builder = builder.with_config(AmazonS3ConfigKey::S3Endpoint, endpoint);
    }
    Ok(Resolved {
        builder: with_encryption(builder, access.encryption.as_ref())?,
        options,
        idle_timeout: access.idle_timeout,
    })
}

fn no_credentials() -> StoreError {
    let problem = "S3 needs AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or store.instance_credentials = true";
    invalid("store.url", problem)
}

fn fits_in_header(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_graphic())
}

fn with_keys(variables: &Variables) -> Result<AmazonS3Builder, StoreError> {
    let required = |name| variables.get(name).ok_or_else(no_credentials);
    let id = required("AWS_ACCESS_KEY_ID")?;
    let token = variables.get("AWS_SESSION_TOKEN");
    if !(fits_in_header(id) && token.is_none_or(fits_in_header)) {
        let problem = "it or AWS_SESSION_TOKEN holds a space, a line ending or non-ASCII text";
        return Err(invalid("AWS_ACCESS_KEY_ID", problem));
    }
    let keys = AmazonS3Builder::new()
        .with_access_key_id(id)
        .with_secret_access_key(required("AWS_SECRET_ACCESS_KEY")?);
    Ok(token.into_iter().fold(keys, AmazonS3Builder::with_token))
}

/// Containers and pods say in variables where their role's credentials are, so the client is given
/// every variable that it knows. Encryption variables are left out if the file sets encryption.
fn with_role(variables: &Variables, access: &S3Access) -> AmazonS3Builder {
    let mut builder = AmazonS3Builder::new();
    for (name, value) in &variables.0 {
        match name.to_ascii_lowercase().parse() {
            Ok(AmazonS3ConfigKey::Encryption(_)) if access.encryption.is_some() => {}
            Ok(key) => builder = builder.with_config(key, value),
            Err(_) => {}
        }
    }
    builder
}

fn with_encryption(
    builder: AmazonS3Builder,
    encryption: Option<&Encryption>,
) -> Result<AmazonS3Builder, StoreError> {
    let algorithm = match encryption {
        None => return Ok(builder),
        Some(Encryption::Kms { key_id: Some(id) }) if fits_in_header(id) => {
            return Ok(builder.with_sse_kms_encryption(id));
        }
        Some(Encryption::Kms { key_id: Some(id) }) => {
            let problem = format!("{id:?} is not a key's id, alias or ARN");
            return Err(invalid("store.kms_key_id", problem));
        }
        Some(Encryption::Kms { key_id: None }) => "aws:kms",
        Some(Encryption::S3) => "AES256",
    };
    // The client does not export the type of this key.
    let key = "aws_server_side_encryption".parse();
    let key = key.map_err(|error| invalid("store.encryption", error))?;
    Ok(builder.with_config(key, algorithm))
}

fn parse_endpoint(source: &'static str, endpoint: &str) -> Result<Url, StoreError> {
    let is_http = endpoint.starts_with("http://") || endpoint.starts_with("https://");
    let url = Url::parse(endpoint).ok();
    url.filter(|_| is_http && endpoint.parse::<hyper::Uri>().is_ok())
        .ok_or_else(|| invalid(source, "use a URL such as https://host:port"))
}

fn with_bucket_in_host(mut url: Url, bucket: &str) -> Result<String, StoreError> {
    let host = url.domain().map(|domain| format!("{bucket}.{domain}"));
    match host.map(|host| url.set_host(Some(&host))) {
        Some(Ok(())) => Ok(url.as_str().trim_end_matches('/').to_owned()),
        _ => Err(invalid(
            "store.virtual_hosted_style",
            "needs an endpoint with a host name, not an IP address; change the endpoint, or remove this key",
        )),
    }
}
