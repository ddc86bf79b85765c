//! Tests the settings that choose the S3 endpoint, the credentials and server-side encryption.

use super::*;
use nix::mount::{MsFlags, mount};
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener};
use std::thread;

fn url(address: SocketAddr) -> String {
    format!("http://{address}")
}

#[test]
fn with_keys_a_variable_gives_the_endpoint_unless_the_file_does() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let Some(s3) = S3::start(&sandbox) else {
        return;
    };
    let other = s3.another_proxy();
    other.inject(Fault::Count, "");
    let with_variable = |daemon: DaemonBuilder| {
        start(
            &sandbox,
            daemon.env("AWS_ENDPOINT_URL", &url(other.address())),
        )
    };
    run(&mut import(
        &sandbox,
        &with_variable(s3.daemon()),
        "base",
        1000,
    ));
    assert_eq!(other.matched_requests(), 0);

    // This check sends no request, so it comes first. If the daemon ignores the environment, the
    // test must stop here, before the next step would fall back to Amazon's address.
    let mut refused = S3::daemon_without_endpoint()
        .env("AWS_ENDPOINT_URL", &url(other.address()))
        .env("AWS_REGION", "not a region")
        .spawn(&sandbox);
    assert!(!refused.wait().success());
    assert!(refused.log().contains("AWS_REGION"), "{}", refused.log());

    with_variable(S3::daemon_without_endpoint()).awc(&["verify", "base"]);
    assert!(other.matched_requests() > 0);
}

/// Starts a mock instance metadata service that hands out the test bucket's keys. It listens on
/// loopback in the test's network namespace.
fn start_metadata_service() -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let role = serde_json::json!({
        "AccessKeyId": S3::KEY.0,
        "SecretAccessKey": S3::KEY.1,
        "Token": "",
        "Expiration": "2999-01-01T00:00:00Z",
    });
    // The daemon asks for a token, for the role's name, and for the role's keys.
    let answers = ["token".to_owned(), "role".to_owned(), role.to_string()];
    thread::spawn(move || {
        for (body, client) in answers.into_iter().zip(listener.incoming().flatten()) {
            let lines = BufReader::new(&client).lines().map_while(Result::ok);
            lines.take_while(|line| !line.is_empty()).for_each(drop);
            let head = format!("connection: close\r\ncontent-length: {}", body.len());
            write!(&client, "HTTP/1.1 200 OK\r\n{head}\r\n\r\n{body}").unwrap();
        }
    });
    address
}

#[test]
fn with_instance_credentials_the_files_endpoint_wins() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let Some(s3) = S3::start(&sandbox) else {
        return;
    };
    let other = s3.another_proxy();
    other.inject(Fault::Count, "");
    let daemon = Daemon::builder()
        .config("store.url = \"s3://awc/test\"\nstore.instance_credentials = true")
        .config(&format!("store.endpoint = \"{}\"", url(s3.proxy.address())))
        .env("AWS_METADATA_ENDPOINT", &url(start_metadata_service()))
        .env("AWS_ENDPOINT_URL_S3", &url(other.address()));
    run(&mut import(
        &sandbox,
        &start(&sandbox, daemon),
        "base",
        1000,
    ));
    assert_eq!(other.matched_requests(), 0);
}

#[test]
fn a_bucket_can_be_named_in_the_host_and_encrypted_by_the_server() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let Some(s3) = S3::start(&sandbox) else {
        return;
    };
    // Only the host name that includes the bucket's name resolves, and only inside the sandbox.
    let hosts = sandbox.path().join("hosts");
    fs::write(&hosts, format!("127.0.0.1 {}.{}\n", S3::BUCKET, S3::DOMAIN)).unwrap();
    mount(
        Some(&hosts),
        "/etc/hosts",
        None::<&str>,
        MsFlags::MS_BIND,
        None::<&str>,
    )
    .unwrap();
    let endpoint = format!("http://{}:{}", S3::DOMAIN, s3.address().port());
    let daemon = S3::daemon_without_endpoint()
        .config(&format!("store.endpoint = \"{endpoint}\""))
        .config("store.virtual_hosted_style = true\nstore.encryption = \"sse-s3\"");
    let daemon = start(&sandbox, daemon);
    run(&mut import(&sandbox, &daemon, "base", 3 * MIB));
    daemon.awc(&["verify", "base"]);
    assert_eq!(daemon.awc(&["ls"])["snapshots"][0]["name"], "base");
    let head = run(S3::curl(s3.address(), "test/tenants/default/names/base").arg("-I"));
    assert!(
        head.to_lowercase()
            .contains("x-amz-server-side-encryption: aes256"),
        "{head}"
    );
}
