//! Tries each kind of request that the daemon makes of its store, and says what is lacking.
//!
//! The diagnosis writes one small object with a random name, and only after it has seen that it may
//! delete. A check that depends on one that failed is left out.

mod finding;
mod probe;

use std::time::Duration;

use object_store::{ObjectStoreExt, PutMode};
use tokio::time::timeout;

pub(crate) use self::finding::{Finding, Verdict};
use self::{
    finding::{fix_for_signature, is_unreachable},
    probe::{Probe, timed_out},
};
use super::{StoreError, TenantStore};

const OPENING_TIME: Duration = Duration::from_secs(6);
const TESTING_TIME: Duration = Duration::from_secs(15);
/// The clean-up has its own time limit, so that it runs even if the tests used up theirs.
const CLEANING_TIME: Duration = Duration::from_secs(9);
pub(crate) const MAX_DIAGNOSIS_TIME: Duration =
    (OPENING_TIME.saturating_add(TESTING_TIME)).saturating_add(CLEANING_TIME);

const CONTENTS: &str = "written by awc doctor";
const LIFECYCLE_RULE: &str = "Turn versioning off, or give the bucket a lifecycle rule for the \
    store's prefix with NoncurrentVersionExpiration of 1 day and ExpiredObjectDeleteMarker. If it \
    has such a rule, there is nothing to do.";
const STRONG_CONSISTENCY: &str =
    "Use a server whose reads and listings show every finished write, with no cache before it.";

/// Takes at most [`MAX_DIAGNOSIS_TIME`], which includes waiting for `store` to open.
pub(crate) async fn diagnose(
    store: impl Future<Output = Result<TenantStore, StoreError>>,
) -> Vec<Finding> {
    let store =
        (timeout(OPENING_TIME, store).await).unwrap_or_else(|_| Err(timed_out(OPENING_TIME)));
    let mut diagnosis = match store.and_then(|store| Probe::new(store, TESTING_TIME)) {
        Ok(probe) => Diagnosis {
            probe,
            findings: Vec::new(),
        },
        Err(error) => return vec![Finding::failed("reachable", &error, "See awcd's log.")],
    };
    if diagnosis.connect().await {
        diagnosis.test_object().await;
    }
    diagnosis.findings
}

struct Diagnosis {
    probe: Probe,
    findings: Vec<Finding>,
}

impl Diagnosis {
    /// Returns whether the store answers and accepts the credentials.
    async fn connect(&mut self) -> bool {
        let (probe, findings) = (&self.probe, &mut self.findings);
        if let Some(bucket) = probe.store.bucket()
            && let Err(error) =
                (probe.request(|| bucket.client.credentials().get_credential())).await
        {
            let fix = "Give the instance, container or pod a role. To use keys instead, remove \
                store.instance_credentials.";
            findings.push(Finding::broken("credentials", error, fix));
            return false;
        }
        let error = probe.is_listed().await.err();
        if let Some(error) = error.as_ref().filter(|error| is_unreachable(error)) {
            findings.push(Finding::failed("reachable", error, "Check store.url."));
            return false;
        }
        findings.push(Finding::works("reachable", &probe.store.location));
        if let Some(error) = &error
            && let Some(fix) = fix_for_signature(error)
        {
            findings.push(Finding::broken("credentials", error, fix));
            return false;
        }
        match error {
            Some(error) => {
                let finding = self.refused("list", &error, "s3:ListBucket");
                self.findings.push(finding);
            }
            None if probe.store.bucket().is_some() => {
                findings.push(Finding::works("credentials", "the server accepts them"));
            }
            None => {}
        }
        true
    }

    async fn test_object(&mut self) {
        let missing = self.missing_key().await;
        self.findings.push(missing);
        if let Err(error) = self.probe.delete().await {
            let mut finding = self.refused("delete", &error, "s3:DeleteObject");
            finding.detail += "; writing was not tested, because the object would have stayed";
            return self.findings.push(finding);
        }
        match self.probe.write(CONTENTS, PutMode::Overwrite).await {
            Ok(_) => self.test_written_object().await,
            Err(error) => {
                let right = "s3:PutObject, with the store.encryption that the bucket requires,";
                self.findings.push(self.refused("write", &error, right));
            }
        }
        self.probe.allow(CLEANING_TIME);
        self.clean_up().await;
    }

    async fn missing_key(&self) -> Finding {
        const NAME: &str = "missing";
        let probe = &self.probe;
        match probe.request(|| probe.store.objects.get(&probe.path)).await {
            Err(StoreError::Missing { .. }) => {
                Finding::works(NAME, "a missing key is reported as missing")
            }
            Ok(_) => Finding::broken(
                NAME,
                "the server answers 200 for a key that does not exist",
                "Check that store.endpoint names an S3 server.",
            ),
            Err(_) if matches!(probe.read().await, Ok(None)) => Finding::warning(
                NAME,
                "the server answers 403 for a missing key, so each such read costs a listing too",
                "Allow s3:ListBucket on the bucket with no condition on s3:prefix.",
            ),
            Err(error) => self.refused(NAME, &error, "s3:GetObject and s3:ListBucket"),
        }
    }

    async fn test_written_object(&mut self) {
        let written = Finding::works("write", "an object can be written");
        self.findings.push(written);
        let read = self.read().await;
        let can_read = matches!(read.verdict, Verdict::Works);
        self.findings.push(read);
        if can_read {
            self.findings.push(self.range().await);
        }
        let has_list_finding = self.findings.iter().any(|finding| finding.name == "list");
        if !has_list_finding {
            self.findings.push(self.list().await);
        }
        self.findings.push(self.conditional_write().await);
    }

    async fn read(&self) -> Finding {
        let problem = "it does not read back as written";
        match self.probe.read().await {
            Ok(Some(bytes)) if bytes == CONTENTS => Finding::works("read", "it reads back whole"),
            Ok(_) => Finding::broken("read", problem, STRONG_CONSISTENCY),
            Err(error) => self.refused("read", &error, "s3:GetObject"),
        }
    }

    async fn range(&self) -> Finding {
        let fix = "Use a server, and any proxy before it, that honours the Range header.";
        match self.probe.read_range(3..10).await {
            Ok(bytes) if bytes == CONTENTS[3..10] => Finding::works("range", "a part can be read"),
            Ok(_) => Finding::broken("range", "a ranged read gives the wrong bytes", fix),
            Err(error) if error.to_string().contains(super::error::RANGE_IGNORED) => {
                let detail = "the server ignores ranges, so it sends up to 8 MiB for each block";
                Finding::warning("range", detail, fix)
            }
            Err(error) => Finding::failed("range", &error, fix),
        }
    }

    async fn list(&self) -> Finding {
        match self.probe.is_listed().await {
            Ok(true) => Finding::works("list", "a listing shows a new object"),
            Ok(false) => {
                Finding::broken("list", "a listing lacks a new object", STRONG_CONSISTENCY)
            }
            Err(error) => self.refused("list", &error, "s3:ListBucket"),
        }
    }

    /// A write with `If-None-Match` must fail while the key exists, and succeed once it is deleted.
    async fn conditional_write(&self) -> Finding {
        const NAME: &str = "conditional";
        let fix = "Use a server that honours `If-None-Match: *` on PUT, or upgrade this one.";
        let attempts = async {
            if self.probe.write("second", PutMode::Create).await? {
                let problem = "the server ignores `If-None-Match`, so no lease can be taken";
                return Ok(Some(problem));
            }
            self.probe.delete().await?;
            let is_created = self.probe.write("third", PutMode::Create).await?;
            Ok((!is_created).then_some("the server refuses a conditional write to a free key"))
        };
        match attempts.await {
            Ok(None) => Finding::works(NAME, "a key can be created only once"),
            Ok(Some(problem)) => Finding::broken(NAME, problem, fix),
            Err(error) => Finding::failed(NAME, &error, fix),
        }
    }

    async fn clean_up(&mut self) {
        let probe = &self.probe;
        let has_marker = match probe.delete().await {
            Ok(has_marker) => has_marker,
            Err(error) => {
                let mut finding = self.refused("delete", &error, "s3:DeleteObject");
                finding.detail += &format!("; the test object {} may be left", probe.path);
                return self.findings.push(finding);
            }
        };
        self.findings.push(match probe.read().await {
            Ok(Some(_)) => {
                let detail = format!("{} can be read after it was deleted", probe.path);
                Finding::broken("delete", detail, STRONG_CONSISTENCY)
            }
            _ => Finding::works("delete", "an object can be deleted"),
        });
        let Some(bucket) = probe.store.bucket() else {
            return;
        };
        self.findings.push(match bucket.is_versioned() {
            true => Finding::warning(
                "versioning",
                "the bucket keeps old versions, so lease renewals pile up and gc frees no space",
                LIFECYCLE_RULE,
            ),
            false => Finding::works("versioning", "the bucket does not keep deleted objects"),
        });
        if has_marker && let Err(error) = probe.delete_versions().await {
            let detail = format!("old versions of the test object are left: {error}");
            let fix = "Let the lifecycle rule expire them, or allow s3:DeleteObjectVersion.";
            self.findings
                .push(Finding::warning("clean-up", detail, fix));
        }
    }

    /// The finding for a failed request that needs the permission `right` on S3.
    fn refused(&self, name: &'static str, error: &StoreError, right: &str) -> Finding {
        let location = &self.probe.store.location;
        let fix = match self.probe.store.bucket() {
            Some(_) => format!("Allow the daemon's credentials {right} for {location}."),
            None => format!("Check that the volume of {location} is healthy and writable by awcd."),
        };
        Finding::failed(name, error, &fix)
    }
}
