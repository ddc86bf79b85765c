//! The HTTP client beneath the S3 client. A request may take any time while it makes progress, and
//! fails when it makes none for `store.idle_timeout`.
//!
//! reqwest's read timeout does that for answers. It cannot do it for uploads, because it runs from
//! the start of a request to the head of its answer, however much is being sent meanwhile.

use std::{
    io, iter,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::{StreamExt, TryStreamExt, stream};
use http_body_util::{BodyExt, Limited};
use hyper::{HeaderMap, Response};
use object_store::{
    ClientConfigKey, ClientOptions,
    client::{
        HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse,
        HttpService, ReqwestConnector,
    },
};
use parking_lot::Mutex;
use tokio::{
    sync::OnceCell,
    time::{Instant, sleep_until},
};

/// An upload is handed to the connection in pieces of this size, and each counts as progress.
const PIECE_BYTES: usize = 16 << 10;
/// The most that Linux buffers for a socket by default. The progress of those bytes cannot be seen.
const SEND_BUFFER_BYTES: usize = 4 << 20;
const MAX_UPLOAD_ANSWER_BYTES: usize = 1 << 20;
/// The same as the S3 client's own default.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Debug)]
pub(super) struct Connector {
    pub idle_timeout: Duration,
    /// Set when an answer shows that the bucket keeps deleted objects.
    pub is_versioned: Arc<AtomicBool>,
}

impl HttpConnector for Connector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let options =
            (options.clone().with_timeout_disabled()).with_read_timeout(self.idle_timeout);
        Ok(HttpClient::new(Transport {
            connector: self.clone(),
            small_requests: ReqwestConnector::default().connect(&options)?,
            uploads: OnceCell::new(),
            options,
        }))
    }
}

#[derive(Debug)]
struct Transport {
    connector: Connector,
    options: ClientOptions,
    small_requests: HttpClient,
    /// Made for the first upload, because making a client loads the host's certificates.
    uploads: OnceCell<reqwest::Client>,
}

#[async_trait::async_trait]
impl HttpService for Transport {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let answer = match request.body().content_length() > PIECE_BYTES {
            true => self.upload(request).await?,
            false => self.small_requests.execute(request).await?,
        };
        // A bucket whose versioning is suspended leaves markers too, with the version `null`.
        if delete_marker(answer.headers()).is_some_and(|version| version != "null")
            && !self.connector.is_versioned.swap(true, Relaxed)
        {
            tracing::warn!(
                "the bucket has versioning on, so it keeps every lease renewal and all that gc deletes, unless a lifecycle rule expires noncurrent versions; `sudo awc doctor` gives the rule"
            );
        }
        Ok(answer)
    }
}

impl Transport {
    async fn upload(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let client = (self.uploads.get_or_try_init(async || self.upload_client())).await;
        let client = client.map_err(failed)?;
        let progress = Arc::new(Mutex::new(Progress::start()));
        let recorded = progress.clone();
        let request = request.map(|body| {
            let pieces = body.into_data_stream().map_ok(|mut frame| {
                stream::iter(iter::from_fn(move || {
                    let piece = frame.split_to(frame.len().min(PIECE_BYTES));
                    (!piece.is_empty()).then_some(piece)
                }))
                .map(Ok::<_, HttpError>)
            });
            let pieces = pieces.try_flatten();
            reqwest::Body::wrap_stream(pieces.inspect_ok(move |piece| recorded.lock().add(piece)))
        });
        let exchange = async {
            let answer = client.execute(request.try_into().map_err(failed)?).await;
            let (head, body) = Response::from(answer.map_err(failed)?).into_parts();
            let body = Limited::new(body, MAX_UPLOAD_ANSWER_BYTES).collect().await;
            let body = body.map_err(|error| HttpError::new_boxed(HttpErrorKind::Decode, error))?;
            Ok(HttpResponse::from_parts(head, body.to_bytes().into()))
        };
        tokio::select! {
            biased;
            answer = exchange => answer,
            error = until_idle(&progress, self.connector.idle_timeout) => Err(error),
        }
    }

    fn upload_client(&self) -> reqwest::Result<reqwest::Client> {
        let is_on = |key| self.options.get_config_value(&key).as_deref() == Some("true");
        let builder = reqwest::Client::builder()
            .user_agent(concat!("awcd/", env!("CARGO_PKG_VERSION")))
            .http1_only()
            .https_only(!is_on(ClientConfigKey::AllowHttp))
            .connect_timeout(CONNECT_TIMEOUT)
            // The kernel ends a connection whose peer accepts none of the buffered bytes.
            .tcp_user_timeout(self.connector.idle_timeout);
        match is_on(ClientConfigKey::NoSystemCertificates) {
            true => builder.tls_certs_only([]).build(),
            false => builder.build(),
        }
    }
}

/// How much of an upload the connection has taken, and when it last took some.
struct Progress {
    bytes: usize,
    at: Instant,
}

impl Progress {
    fn start() -> Self {
        let at = Instant::now();
        Self { bytes: 0, at }
    }

    fn add(&mut self, piece: &[u8]) {
        self.bytes += piece.len();
        self.at = Instant::now();
    }

    /// The bytes in the socket's buffer may still be on their way. A full buffer is allowed two
    /// more timeouts to drain, and fewer bytes are allowed proportionally less.
    fn deadline(&self, idle_timeout: Duration) -> Instant {
        let buffered = self.bytes.min(SEND_BUFFER_BYTES) as f64 / SEND_BUFFER_BYTES as f64;
        self.at + idle_timeout.mul_f64(1.0 + 2.0 * buffered)
    }
}

async fn until_idle(progress: &Mutex<Progress>, idle_timeout: Duration) -> HttpError {
    loop {
        let deadline = progress.lock().deadline(idle_timeout);
        if deadline <= Instant::now() {
            let idle = progress.lock().at.elapsed();
            let text = format!(
                "the upload timed out after {idle:.1?} without progress, and store.idle_timeout is {idle_timeout:?}"
            );
            return HttpError::new(HttpErrorKind::Timeout, io::Error::other(text));
        }
        sleep_until(deadline).await;
    }
}

fn failed(error: reqwest::Error) -> HttpError {
    HttpError::new(HttpErrorKind::Request, error.without_url())
}

/// The version of the delete marker that an answer is about.
pub(super) fn delete_marker(headers: &HeaderMap) -> Option<&str> {
    let text = |name| headers.get(name)?.to_str().ok();
    text("x-amz-version-id").filter(|_| text("x-amz-delete-marker") == Some("true"))
}
