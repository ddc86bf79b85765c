//! Tests that the daemon uses a bucket over HTTPS only if it trusts the server's certificate.

mod host {
    use crate::repository::*;
    use awc_tests::S3;

    #[test]
    fn a_bucket_is_used_only_if_its_certificate_is_trusted() {
        let Some(sandbox) = Sandbox::new() else {
            return;
        };
        let Some(s3) = S3::start(&sandbox) else {
            return;
        };
        let trusting = s3.daemon_over_tls().config(QUIET);
        let trusting = (trusting.env("SSL_CERT_FILE", text(&s3.certificate))).start(&sandbox);
        let mounted = workspace(&trusting, "default", &tree(&sandbox, 0..3, 3), "base");
        (0..3).for_each(|seed| read(&mounted, seed, 3).unwrap());

        let wary = s3.daemon_over_tls().config(QUIET).start(&sandbox);
        let error = failure(&mut wary.client(&["verify", "base"]), 1);
        assert_says(&error, "store.endpoint: invalid peer certificate");
        assert_says(&error, "trusted certificates");
    }
}
