//! Requests to a mock server that answers slowly, not at all, or with a refusal.

use std::time::Duration;

use awc_snapshot::{PackId, UploadId};
use bytes::Bytes;

use crate::storage::store::{
    Encryption, StoreError, Verdict, diagnose,
    key::Key,
    mock::{Fault, MockS3},
};

const IDLE: Duration = Duration::from_secs(2);

fn pack_id() -> PackId {
    PackId {
        upload: UploadId([7; 16]),
        number: 0.into(),
    }
}

fn name(text: &str) -> Key {
    Key::Name(text.parse().unwrap())
}

async fn put_pack(s3: &MockS3, bytes: usize) -> Result<(), StoreError> {
    let key = Key::Pack(pack_id());
    s3.store.put(&key, vec![7; bytes].into()).await
}

fn mock_without_retries() -> MockS3 {
    let mut s3 = MockS3::start_with(|access| access.idle_timeout = IDLE);
    s3.store.retry_for = Duration::ZERO;
    s3
}

#[tokio::test]
async fn a_transfer_that_makes_progress_outlasts_the_idle_timeout() {
    // Far more than the sockets' buffers hold.
    const BYTES: usize = 32 << 20;
    let s3 = mock_without_retries();
    s3.inject("PUT", "packs", Fault::Slow(4 * IDLE));
    put_pack(&s3, BYTES).await.unwrap();
    s3.inject("GET", "packs", Fault::Slow(2 * IDLE));
    let read = s3.store.read_pack(pack_id(), 0..100_000).await;
    assert!(read.unwrap() == vec![7; 100_000]);
}

#[tokio::test]
async fn a_silent_server_fails_every_kind_of_request() {
    let s3 = mock_without_retries();
    let assert_timed_out = |error: StoreError| {
        let is_timeout = error.is_transient() && error.to_string().contains("timed out");
        assert!(is_timeout, "{error}");
    };
    put_pack(&s3, 1000).await.unwrap();
    for fault in [Fault::Silence, Fault::StopMidway] {
        s3.inject("GET", "packs", fault);
        assert_timed_out(s3.store.read_pack(pack_id(), 0..1000).await.unwrap_err());
    }
    for bytes in [1000, 100_000] {
        s3.inject("PUT", "packs", Fault::Silence);
        assert_timed_out(put_pack(&s3, bytes).await.unwrap_err());
    }
}

#[tokio::test]
async fn a_pack_is_retried_even_if_its_first_attempt_outlasted_the_time_for_retries() {
    let mut s3 = mock_without_retries();
    s3.store.retry_for = IDLE / 2;
    s3.inject("PUT", "packs", Fault::Silence);
    put_pack(&s3, 100_000).await.unwrap();
}

#[tokio::test]
async fn a_full_bucket_and_a_missing_feature_are_not_retried() {
    let s3 = MockS3::start();
    for fault in [Fault::Status(507), Fault::Code(403, "QuotaExceeded")] {
        s3.inject("PUT", "packs", fault);
        let outcome = put_pack(&s3, 100_000).await;
        let is_full = matches!(outcome, Err(StoreError::Full { .. }));
        assert!(is_full, "{outcome:?}");
    }
    s3.inject("PUT", "names", Fault::Status(501));
    let error = s3.store.create(&name("a"), &"x".into()).await.unwrap_err();
    assert!(error.to_string().contains("conditional writes"), "{error}");
    assert_eq!(s3.state().requests.len(), 3);
}

#[tokio::test]
async fn a_403_means_missing_only_if_a_listing_lacks_the_key() {
    let s3 = MockS3::start();
    s3.state().answers_403_for_missing = true;
    let store = &s3.store;
    store.put(&name("base-2"), "x".into()).await.unwrap();
    assert_eq!(store.get_record(&name("base")).await.unwrap(), None);
    assert_eq!(store.size_of(&name("base")).await.unwrap(), None);
    assert_eq!(store.size_of(&name("base-2")).await.unwrap(), Some(1));
    let pack = store.read_pack(pack_id(), 0..1).await;
    assert!(matches!(pack, Err(StoreError::Missing { .. })));

    let assert_denied = async |key| {
        let outcome = store.get_record(&name(key)).await;
        let is_permanent = matches!(outcome, Err(StoreError::Permanent { .. }));
        assert!(is_permanent, "{outcome:?}");
    };
    let fail_listing =
        |status| (s3.state().faults).push(("GET /bucket?".into(), Fault::Status(status)));
    // The object exists, and reading it is denied.
    (0..2).for_each(|_| s3.inject("GET", "names", Fault::Status(403)));
    assert_denied("base-2").await;
    // The object is missing, but nothing can show that.
    fail_listing(403);
    assert_denied("base").await;
    fail_listing(503);
    assert_eq!(store.get_record(&name("base")).await.unwrap(), None);
    // The object is created between the read and the listing.
    s3.inject("GET", "names", Fault::Status(403));
    let created = store.get_record(&name("base-2")).await.unwrap();
    assert_eq!(created, Some(Bytes::from("x")));
}

#[tokio::test]
async fn every_write_asks_for_the_configured_encryption() {
    let kms = |key_id: Option<&str>| Encryption::Kms {
        key_id: key_id.map(Into::into),
    };
    for (encryption, expected) in [
        (None, &[][..]),
        (Some(Encryption::S3), &[": AES256"]),
        (Some(kms(None)), &[": aws:kms"]),
        (
            Some(kms(Some("alias/k"))),
            &["-aws-kms-key-id: alias/k", ": aws:kms"],
        ),
    ] {
        let s3 = MockS3::start_with(|access| access.encryption = encryption);
        put_pack(&s3, 100_000).await.unwrap();
        s3.store.create(&name("a"), &"x".into()).await.unwrap();
        for request in &s3.state().requests {
            let lines = request.iter();
            let mut sent = Vec::from_iter(
                lines.filter_map(|line| line.strip_prefix("x-amz-server-side-encryption")),
            );
            sent.sort_unstable();
            assert_eq!(sent, expected);
        }
    }
}

#[tokio::test]
async fn a_diagnosis_blames_the_request_that_was_refused_and_leaves_nothing() {
    let denied = Fault::Code(403, "AccessDenied");
    let no_bucket = Fault::Code(404, "NoSuchBucket");
    let skewed = Fault::Code(403, "RequestTimeTooSkewed");
    for (request, fault, times, expected) in [
        ("GET /bucket?", denied, 1, ("list", "s3:ListBucket")),
        ("PUT", denied, 1, ("write", "s3:PutObject")),
        ("PUT", Fault::Status(507), 1, ("write", "Free space")),
        ("GET /bucket/", denied, 9, ("read", "s3:GetObject")),
        ("DELETE", denied, 2, ("delete", "s3:DeleteObject")),
        ("GET", Fault::Status(301), 1, ("reachable", "store.region")),
        ("GET", no_bucket, 1, ("reachable", "Correct")),
        ("GET", skewed, 1, ("credentials", "clock")),
    ] {
        let s3 = MockS3::start();
        s3.state().faults = vec![(request.into(), fault); times];
        let findings = diagnose(async { Ok(s3.store.clone()) }).await;
        let broken = findings
            .iter()
            .filter_map(|finding| match &finding.verdict {
                Verdict::Broken { fix } => Some((finding.name, fix.contains(expected.1))),
                _ => None,
            });
        let broken = Vec::from_iter(broken);
        assert_eq!(broken, [(expected.0, true)], "{findings:#?}");
        assert!(s3.state().objects.is_empty(), "{request} {fault:?}");
    }
}
