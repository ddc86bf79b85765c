//! HTTP/1.1 to the daemon's socket. Each request has its own connection and a deadline,
//! so a daemon that hangs or restarts leaves nothing stuck here.

mod socket;
mod streams;

use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::{Body, Incoming};
use hyper::http::request::Builder;
use hyper::{Method, Request, Response, header};
use hyper_util::rt::TokioIo;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use tokio::net::UnixStream;
use tokio::runtime::{self, Runtime};

use self::socket::Socket;
use super::error::Error;
use awc_protocol::{IDEMPOTENCY_KEY, fallback_socket};

pub(super) const STATUS: &str = "/v1/status";
pub(super) const TENANTS: &str = "/v1/tenants";
pub(super) const DEVICES: &str = "/v1/devices";
pub(super) const LIMITS: &str = "/v1/limits";
pub(super) const CONTAINMENT: &str = "/v1/containment";
const STORE_CHECK: &str = "/v1/store/check";
pub(super) const COMPACT: &str = "/v1/state/compact";

/// Longer than a request parks by default, so that the daemon's refusal arrives first.
const DEADLINE: Duration = Duration::from_secs(15);
const CHANGE_DEADLINE: Duration = Duration::from_mins(10);
const MAX_ANSWER_BYTES: usize = 256 << 20;

/// The body of an answer, kept as text so that fields unknown to this client survive.
#[derive(Debug)]
pub(super) struct Document(pub(super) String);

impl Document {
    pub(super) fn text(&self) -> &str {
        &self.0
    }

    pub(super) fn parse<T: DeserializeOwned>(&self) -> Result<T, Error> {
        serde_json::from_str(&self.0).map_err(|error| Error::Answer(error.to_string()))
    }
}

pub(super) struct Client {
    socket: PathBuf,
    tenant: Option<String>,
    deadline: Duration,
    leaves: bool,
    runtime: Runtime,
}

impl Client {
    pub(super) fn new(socket: PathBuf, tenant: Option<String>) -> Result<Self, Error> {
        let runtime = runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .map_err(|error| Error::Local("start the client", error))?;
        Ok(Self {
            socket,
            tenant,
            deadline: DEADLINE,
            leaves: false,
            runtime,
        })
    }

    /// For commands that take as long as their snapshot is large.
    pub(super) fn without_deadline(mut self) -> Self {
        self.deadline = Duration::MAX;
        self
    }

    /// An operation that it posts is answered at once, with its id.
    pub(super) fn leaving(mut self) -> Self {
        self.leaves = true;
        self
    }

    pub(super) fn get(&self, route: &str) -> Result<Document, Error> {
        self.send(
            self.request(Method::GET, route),
            Bytes::new(),
            self.deadline,
        )
    }

    /// Has the daemon test its store, which the daemon bounds in time.
    pub(super) fn check_store(&self) -> Result<Document, Error> {
        let deadline = self
            .deadline
            .saturating_add(awc_protocol::store::MAX_DIAGNOSIS_TIME);
        self.send(
            self.request(Method::POST, STORE_CHECK),
            Bytes::new(),
            deadline,
        )
    }

    /// Asks for a change.
    pub(super) fn post(
        &self,
        route: &str,
        idempotency_key: Option<&str>,
        body: &impl Serialize,
    ) -> Result<Document, Error> {
        let mut request =
            (self.request(Method::POST, route)).header(header::CONTENT_TYPE, "application/json");
        if let Some(key) = idempotency_key {
            request = request.header(IDEMPOTENCY_KEY, key);
        }
        if self.leaves {
            request = request.header("prefer", "respond-async");
        }
        let body = serde_json::to_vec(body)
            .map_err(|error| Error::Local("write the request", error.into()))?;
        self.send(request, body.into(), CHANGE_DEADLINE.max(self.deadline))
    }

    /// The start of a request, to which a command may add headers.
    fn request(&self, method: Method, route: &str) -> Builder {
        let query = self.tenant.as_ref().map_or_else(String::new, |tenant| {
            let join = if route.contains('?') { '&' } else { '?' };
            format!(
                "{join}tenant={}",
                utf8_percent_encode(tenant, NON_ALPHANUMERIC)
            )
        });
        Request::builder()
            .method(method)
            .uri(format!("{route}{query}"))
            .header(header::HOST, "awcd")
    }

    fn send(&self, request: Builder, body: Bytes, deadline: Duration) -> Result<Document, Error> {
        let request = build(request, Full::new(body))?;
        let answer = async { self.read(self.exchange(request).await?).await };
        self.runtime
            .block_on(async { tokio::time::timeout(deadline, answer).await })
            .map_err(|_| Error::TimedOut(self.socket.clone(), deadline))?
    }

    async fn exchange<B>(&self, request: Request<B>) -> Result<Response<Incoming>, Error>
    where
        B: Body<Data = Bytes, Error: std::error::Error + Send + Sync> + Send + 'static,
    {
        let stream = (UnixStream::connect(&self.socket).await)
            .or_else(|error| {
                UnixStream::from_std(fallback_socket::connect(&self.socket).ok_or(error)?)
            })
            .map_err(|error| self.cannot_connect(&error))?;
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(Socket(stream)))
                .await
                .map_err(|error| self.broken(error))?;
        tokio::spawn(connection);
        (sender.send_request(request).await).map_err(|error| self.broken(error))
    }

    async fn read(&self, answer: Response<Incoming>) -> Result<Document, Error> {
        let (head, body) = answer.into_parts();
        let body = Limited::new(body, MAX_ANSWER_BYTES)
            .collect()
            .await
            .map_err(|error| self.broken(error))?;
        let document = String::from_utf8(body.to_bytes().into())
            .map(Document)
            .map_err(|error| Error::Answer(error.to_string()))?;
        if !head.status.is_success() {
            return Err(Error::from_answer(head.status, document));
        }
        document.parse::<IgnoredAny>()?;
        Ok(document)
    }

    fn cannot_connect(&self, error: &io::Error) -> Error {
        match error.kind() {
            ErrorKind::NotFound | ErrorKind::ConnectionRefused => {
                Error::NoDaemon(self.socket.clone())
            }
            ErrorKind::PermissionDenied => Error::Denied(self.socket.clone()),
            ErrorKind::WouldBlock => self.broken("its queue of connections is full"),
            _ => self.broken(error),
        }
    }

    fn broken(&self, cause: impl ToString) -> Error {
        Error::Connection(self.socket.clone(), cause.to_string())
    }
}

fn build<B>(request: Builder, body: B) -> Result<Request<B>, Error> {
    (request.body(body))
        .map_err(|error| Error::Usage(format!("an argument does not fit in a request: {error}")))
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::os::unix::net::UnixListener;
    use std::thread;

    use super::*;

    /// Asks a server that gives one fixed answer. Also returns the request's first line.
    fn ask(tenant: Option<&str>, status: u16, body: &str) -> (Result<Document, Error>, String) {
        let directory = tempfile::tempdir().unwrap();
        let socket = directory.path().join("socket");
        let listener = UnixListener::bind(&socket).unwrap();
        let answer = format!(
            "HTTP/1.1 {status} X\r\ncontent-length: {}\r\n\r\n{body}",
            body.len()
        );
        let server = thread::spawn(move || {
            let (mut stream, _) = listener.accept().unwrap();
            let lines = BufReader::new(&stream).lines().map(Result::unwrap);
            let mut head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            stream.write_all(answer.as_bytes()).unwrap();
            head.remove(0)
        });
        let client = Client::new(socket, tenant.map(str::to_owned)).unwrap();
        (client.get(TENANTS), server.join().unwrap())
    }

    #[test]
    fn a_tenants_name_is_encoded_and_the_answer_is_untouched() {
        let body = r#"{"z": 1.50, "unknown": []}"#;
        let (answer, request) = ask(Some("a b&c/é\n"), 200, body);
        assert_eq!(
            request,
            "GET /v1/tenants?tenant=a%20b%26c%2F%C3%A9%0A HTTP/1.1"
        );
        assert_eq!(answer.unwrap().text(), body);
    }

    #[test]
    fn a_refusals_class_sets_the_exit_status() {
        for (class, exit_status) in [("capacity", 75), ("structural", 65), ("novel", 1)] {
            let body =
                format!(r#"{{"error": {{"code": "C", "class": "{class}", "message": "no"}}}}"#);
            let error = ask(None, 429, &body).0.unwrap_err();
            assert_eq!(
                (error.exit_status(), error.to_string()),
                (exit_status, "no".into())
            );
        }
    }

    #[test]
    fn an_answer_that_is_not_json_is_an_error() {
        for status in [200, 502] {
            assert!(matches!(
                ask(None, status, "<html>").0,
                Err(Error::Answer(_))
            ));
        }
    }

    #[test]
    fn a_missing_and_a_silent_daemon_are_told_apart() {
        let directory = tempfile::tempdir().unwrap();
        let socket = directory.path().join("socket");
        let mut client = Client::new(socket.clone(), None).unwrap();
        assert!(matches!(client.get(STATUS), Err(Error::NoDaemon(_))));
        let _silent = UnixListener::bind(&socket).unwrap();
        client.deadline = Duration::from_millis(20);
        assert!(matches!(client.get(STATUS), Err(Error::TimedOut(..))));
    }
}
