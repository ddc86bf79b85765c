//! Tests the format of API errors, and the limits on the size and rate of requests.

use crate::admission::*;
use awc_tests::Sandbox;

fn with_body(daemon: &Daemon, uid: u32, length: usize, sent: usize) -> Connection {
    let head = format!("GET /v1/status HTTP/1.1\r\ncontent-length: {length}\r\n\r\n");
    Connection::open(daemon, uid)
        .send(&head)
        .send(&" ".repeat(sent))
}

#[test]
fn every_error_is_one_json_document() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let daemon = daemon_with("").start(&sandbox);
    let send = |uid, line| Connection::open(&daemon, uid).send(&format!("{line} HTTP/1.1\r\n\r\n"));
    for (mut connection, status, code, words) in [
        (send(ALICE, "GET /v2"), 404, "NOT_FOUND", "/v2"),
        (
            send(ALICE, "PUT /v1/status"),
            405,
            "METHOD_NOT_ALLOWED",
            "PUT",
        ),
        (
            send(0, "GET /v1/status?tenant=a&tenant=b"),
            422,
            "INVALID_ARGUMENT",
            "tenant",
        ),
        (
            send(ALICE, "GET /v1/limits?tenant=bob"),
            403,
            "PERMISSION_DENIED",
            "alice",
        ),
        (
            send(ALICE, "POST /v1/state/compact"),
            403,
            "PERMISSION_DENIED",
            "operator",
        ),
        (
            compact(&daemon, "", "", "{"),
            422,
            "INVALID_ARGUMENT",
            "line 1",
        ),
        (
            compact(&daemon, "", "", r#"{"fast": 1}"#),
            422,
            "INVALID_ARGUMENT",
            "fast",
        ),
        (
            compact(&daemon, "?tenant=..", "", "{}"),
            422,
            "INVALID_ARGUMENT",
            "tenant name",
        ),
        (
            compact(&daemon, "", &"k".repeat(256), "{}"),
            422,
            "INVALID_ARGUMENT",
            "255",
        ),
    ] {
        let reply = connection.reply();
        let error = &reply.body["error"];
        assert!(reply.status == status && error["code"] == code, "{reply:?}");
        assert_eq!(
            error["class"],
            if status == 422 { "structural" } else { "other" }
        );
        assert!(
            error["message"].as_str().unwrap().contains(words),
            "{error}"
        );
        assert_eq!(reply.headers.contains_key("allow"), status == 405);
    }
    let long_head = format!("GET /{}", "a".repeat(17 << 10));
    assert_eq!(send(ALICE, &long_head).reply().status, 431);
    wait_until_drained(&daemon);
    assert_refusals(&daemon, &[]);
}

#[test]
fn a_body_past_a_mebibyte_is_refused_without_waiting_for_its_end() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let daemon = daemon_with("").start(&sandbox);
    let most = 1 << 20;
    assert_eq!(with_body(&daemon, ALICE, most, most).reply().status, 200);
    let error = refused(
        with_body(&daemon, ALICE, most + 1, 0).reply(),
        422,
        "api.max_request_bytes",
    );
    assert!(error["value"] == most && error["observed"] == most + 1);

    let mut endless = Connection::open(&daemon, 0)
        .send("POST /v1/state/compact HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\nffffffff\r\n")
        .send(&" ".repeat(most + 1));
    refused(endless.reply(), 422, "api.max_request_bytes");
    wait_until_drained(&daemon);
    assert_refusals(&daemon, &[("api.max_request_bytes", 2)]);
}

#[test]
fn unfinished_requests_hold_bounded_memory_and_no_slot() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let daemon = daemon_with(
        "[api]\nmax_request_bytes = 2000\nmax_buffered_bytes = 3000\nmax_buffered_bytes_per_tenant = 2000\n\
         max_operations_per_tenant = 2\nread_timeout = \"1h\"\n[governor]\nmax_concurrency = 2",
    )
    .start(&sandbox);
    let first = with_body(&daemon, ALICE, 1500, 1);
    wait_for_use(&daemon, "api.max_buffered_bytes", 1500);
    refused(
        with_body(&daemon, ALICE, 501, 0).reply(),
        429,
        "api.max_buffered_bytes_per_tenant",
    );
    refused(
        with_body(&daemon, BOB, 1501, 0).reply(),
        429,
        "api.max_buffered_bytes",
    );
    let second = with_body(&daemon, ALICE, 500, 1);
    wait_for_use(&daemon, "api.max_buffered_bytes", 2000);
    refused(
        ask(&daemon, ALICE).reply(),
        429,
        "api.max_operations_per_tenant",
    );
    assert_eq!(ask(&daemon, BOB).reply().status, 200);

    drop(first);
    assert_eq!(second.send(&" ".repeat(499)).reply().status, 200);
    wait_until_drained(&daemon);
    let limits = [
        "api.max_buffered_bytes_per_tenant",
        "api.max_buffered_bytes",
        "api.max_operations_per_tenant",
    ];
    assert_refusals(&daemon, &limits.map(|limit| (limit, 1)));
}

#[test]
fn each_tenant_has_its_own_rate_and_the_operator_has_none() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let daemon = daemon_with("[quota]\napi_rate_per_second = 1\napi_burst = 5")
        .config("api_rate_per_second = 2\napi_burst = 20")
        .start(&sandbox);
    for (uid, rate, burst, key) in [
        (ALICE, 1, 5, "quota.api_rate_per_second"),
        (BOB, 2, 20, "tenants[1].api_rate_per_second"),
    ] {
        let mut connection = Connection::open(&daemon, uid);
        let replies = (0..1000).map(|_| connection.get("/v1/status"));
        let (served, reply) = replies
            .enumerate()
            .find(|(_, reply)| reply.status != 200)
            .unwrap();
        assert_eq!(reply.headers["retry-after"], "1");
        let error = refused(reply, 429, "quota.api_rate_per_second");
        assert!(
            served >= burst && error["burst"] == burst,
            "{served} {error}"
        );
        assert!(error["value"] == rate && error["key"] == key, "{error}");
        std::thread::sleep(std::time::Duration::from_secs(1));
        assert_eq!(connection.get("/v1/status").status, 200);
    }
    let mut operator = Connection::open(&daemon, 0);
    assert!((0..50).all(|_| operator.get("/v1/status?tenant=alice").status == 200));
    assert_refusals(&daemon, &[("quota.api_rate_per_second", 2)]);
}
