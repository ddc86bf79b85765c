//! The gate around kinds of handler that the daemon's own routes do not show.

use std::{sync::Arc, time::Duration};

use awc_governor::Lane;
use axum::{Extension, body::Body, extract::Request};
use http_body_util::BodyExt;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex},
    task::JoinHandle,
};
use utoipa_axum::routes;

use super::{connection::serve_connection, router::Routes};
use crate::{
    config::Config,
    history::Recorder,
    service::{Admission, Call, Caller, Result, rules::Rules},
    state::DatabaseMonitor,
};

const fn streamed(action: &'static str) -> Rules {
    let mut rules = Rules::read(action, Lane::Write);
    rules.streams_input = true;
    rules
}

const RULES: [&Rules; 3] = [
    &streamed("count"),
    &streamed("echo"),
    &Rules::read("panics", Lane::Read),
];

#[utoipa::path(post, path = "/count")]
async fn count(Extension(call): Extension<Call>, request: Request) -> Result<String> {
    call.read(RULES[0], async |_| Ok(count_bytes(request).await))
        .await
}

async fn count_bytes(request: Request) -> String {
    let (mut body, mut bytes) = (request.into_body(), 0);
    while let Some(frame) = body.frame().await {
        match frame {
            Ok(frame) => bytes += frame.into_data().unwrap().len(),
            Err(error) => return error.to_string(),
        }
    }
    format!("{bytes} bytes")
}

/// Sends back what it is sent, as it comes.
#[utoipa::path(get, path = "/echo")]
async fn echo(Extension(call): Extension<Call>, request: Request) -> Result<Body> {
    call.read(RULES[1], async |context| {
        context.ticket.grow(1000);
        Ok(request.into_body())
    })
    .await
}

#[utoipa::path(get, path = "/panic")]
async fn panics(Extension(call): Extension<Call>) -> Result<()> {
    call.read(RULES[2], async |_| panic!("as the test asks"))
        .await
}

fn connect() -> (DuplexStream, Arc<Admission>, JoinHandle<()>) {
    let config = Config::parse("api.read_timeout = \"1s\"").unwrap();
    let (_, state) = DatabaseMonitor::new(config.state.clone());
    let recorder = Recorder::new(&config.history);
    let admission = Arc::new(Admission::new(&config, state, recorder, u64::MAX).unwrap());
    let (router, _) = Routes::new(admission.clone())
        .add_from(&RULES, routes!(count))
        .add_from(&RULES, routes!(echo))
        .add_from(&RULES, routes!(panics))
        .finish();
    let name = "build".parse().unwrap();
    let mut caller = axum::http::Extensions::new();
    caller.insert(Caller::Tenant { name, uid: 1 });
    let (client, server) = duplex(4096);
    let served =
        tokio::spawn(async move { serve_connection(server, &config.api, router, caller).await });
    (client, admission, served)
}

async fn rest(mut client: DuplexStream) -> String {
    let mut text = String::new();
    client.read_to_string(&mut text).await.unwrap();
    text
}

/// Slots, memory and operations.
fn held(admission: &Admission) -> (u32, u64, u64) {
    let load = admission.governor.snapshot();
    let operations = admission.operations.usage(|_| true)[0].1;
    (load.running, load.memory_bytes, operations)
}

const UPLOAD: &[u8] =
    b"POST /count HTTP/1.1\r\nconnection: close\r\ncontent-length: 4194304\r\n\r\n";

#[tokio::test(start_paused = true)]
async fn a_streamed_upload_may_be_large_and_long_while_it_keeps_moving() {
    let (mut client, admission, _) = connect();
    client.write_all(UPLOAD).await.unwrap();
    for _ in 0..4 {
        tokio::time::sleep(Duration::from_millis(900)).await;
        assert_eq!(held(&admission).0, 1);
        client.write_all(&vec![0; 1 << 20]).await.unwrap();
    }
    assert!(rest(client).await.ends_with("4194304 bytes"));
    assert_eq!(held(&admission), (0, 0, 0));
}

#[tokio::test(start_paused = true)]
async fn a_streamed_upload_that_stops_is_refused() {
    let (mut client, admission, _) = connect();
    client.write_all(UPLOAD).await.unwrap();
    assert!(rest(client).await.ends_with("raise api.read_timeout"));
    assert_eq!(held(&admission), (0, 0, 0));
}

#[tokio::test(start_paused = true)]
async fn a_streamed_answer_holds_its_slot_until_the_client_leaves() {
    let (mut client, admission, served) = connect();
    let request = b"GET /echo HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n1\r\na\r\n";
    client.write_all(request).await.unwrap();
    assert_eq!(client.read_u8().await.unwrap(), b'H');
    assert_eq!(held(&admission), (1, (64 << 10) + 1000, 1));
    drop(client);
    served.await.unwrap();
    assert_eq!(held(&admission), (0, 0, 0));
}

#[tokio::test]
async fn a_handler_that_panics_holds_nothing() {
    let (mut client, admission, served) = connect();
    let request = b"GET /panic HTTP/1.1\r\n\r\n";
    client.write_all(request).await.unwrap();
    assert!(served.await.unwrap_err().is_panic());
    assert_eq!(held(&admission), (0, 0, 0));
}
