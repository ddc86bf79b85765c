//! Which setting wins, and which are refused. No test here sends a request.

use object_store::aws::AmazonS3ConfigKey::{self, Region, S3Endpoint};

use crate::storage::store::{
    Credentials, Encryption, S3Access, Store, StoreConfig,
    mock::{access, config},
    s3::{Variables, settings::resolve},
};

const FILE: &str = "http://127.0.0.1:1";
const KEYS: [(&str, &str); 2] = [("AWS_ACCESS_KEY_ID", "id"), ("AWS_SECRET_ACCESS_KEY", "s")];

fn with_keys(others: &[(&str, &str)]) -> Variables {
    Variables::new(KEYS.iter().chain(others).copied())
}

fn resolved(
    config: &StoreConfig,
    variables: &[(&str, &str)],
    key: AmazonS3ConfigKey,
) -> Option<String> {
    let resolved = resolve("bucket", config, &with_keys(variables)).unwrap();
    resolved.builder.get_config_value(&key)
}

#[test]
fn the_file_wins_over_each_variable_and_the_specific_variable_over_the_general() {
    let endpoints = [
        ("AWS_ENDPOINT_URL_S3", "http://127.0.0.1:2"),
        ("AWS_ENDPOINT_URL", "http://127.0.0.1:3"),
    ];
    let regions = [("AWS_REGION", "one"), ("AWS_DEFAULT_REGION", "two")];
    for credentials in [Credentials::Keys, Credentials::Instance] {
        let access = S3Access {
            credentials,
            ..access()
        };
        let mut config = config(FILE, access);
        config.region = Some("file".into());
        assert_eq!(resolved(&config, &endpoints, S3Endpoint).unwrap(), FILE);
        assert_eq!(resolved(&config, &regions, Region).unwrap(), "file");

        (config.endpoint, config.region) = (None, None);
        for (variables, key) in [(endpoints, S3Endpoint), (regions, Region)] {
            let [first, second] = variables;
            assert_eq!(resolved(&config, &variables, key).unwrap(), first.1);
            let first_is_empty = [(first.0, ""), second];
            assert_eq!(resolved(&config, &first_is_empty, key).unwrap(), second.1);
            assert_eq!(resolved(&config, &[], key), None);
        }
    }
}

#[test]
fn encryption_in_the_file_is_not_mixed_with_a_variables_key() {
    let access = S3Access {
        credentials: Credentials::Instance,
        encryption: Some(Encryption::S3),
        ..access()
    };
    let variables = [
        ("AWS_SERVER_SIDE_ENCRYPTION", "aws:kms"),
        ("AWS_SSE_KMS_KEY_ID", "k"),
    ];
    let config = config(FILE, access);
    let value = |key: &str| resolved(&config, &variables, key.parse().unwrap());
    assert_eq!(value("aws_server_side_encryption").unwrap(), "AES256");
    assert_eq!(value("aws_sse_kms_key_id"), None);
}

#[test]
fn bad_settings_are_refused_with_their_source() {
    let good = || config(FILE, access());
    let with_url = |url: &str| StoreConfig {
        url: url.into(),
        ..good()
    };
    let no_endpoint = StoreConfig {
        endpoint: None,
        ..good()
    };
    let hosted = S3Access {
        virtual_hosted_style: Some(true),
        ..access()
    };
    let key_id = Some("two\nlines".into());
    let encrypted = S3Access {
        encryption: Some(Encryption::Kms { key_id }),
        ..access()
    };
    let key_is = |id| Some(("AWS_ACCESS_KEY_ID", id));
    let no_scheme = Some(("AWS_ENDPOINT_URL", "127.0.0.1:1"));
    for (config, variable, expected) in [
        (with_url("/var/lib/store"), None, "store.url"),
        (with_url("file://relative"), None, "store.url"),
        (config("127.0.0.1:1", access()), None, "store.endpoint"),
        (config(FILE, hosted), None, "store.virtual_hosted_style"),
        (config(FILE, encrypted), None, "store.kms_key_id"),
        (good(), key_is(""), "store.instance_credentials"),
        (good(), key_is("id\r"), "AWS_ACCESS_KEY_ID"),
        (good(), Some(("AWS_REGION", "a b")), "AWS_REGION"),
        (no_endpoint, no_scheme, "AWS_ENDPOINT_URL"),
    ] {
        let opened = Store::open_with(&config, &with_keys(variable.as_slice()));
        let error = opened.err().unwrap();
        assert!(error.to_string().contains(expected), "{error}");
    }
}
