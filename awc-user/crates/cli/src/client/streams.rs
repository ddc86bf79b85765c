//! Requests whose body, or whose answer, is a stream of any length.

use bytes::Bytes;
use http_body_util::{BodyExt, Empty};
use hyper::body::Body;
use hyper::{Method, StatusCode, header};

use super::{Client, Document, build};
use crate::error::Error;
use awc_protocol::IDEMPOTENCY_KEY;
use awc_protocol::{ERROR_TRAILER, WARNING_TRAILER};
use awc_text::Visible;

impl Client {
    /// The answer may come before `tar` has ended.
    pub(crate) fn upload(
        &self,
        route: &str,
        idempotency_key: Option<&str>,
        tar: impl Body<Data = Bytes, Error = std::io::Error> + Send + 'static,
    ) -> Result<Document, Error> {
        let mut request =
            (self.request(Method::PUT, route)).header(header::CONTENT_TYPE, "application/x-tar");
        if let Some(key) = idempotency_key {
            request = request.header(IDEMPOTENCY_KEY, key);
        }
        let request = build(request, tar)?;
        (self.runtime).block_on(async { self.read(self.exchange(request).await?).await })
    }

    /// `Ok` only if `take` has had the whole answer.
    pub(crate) fn download(
        &self,
        route: &str,
        mut take: impl FnMut(&[u8]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let request = (self.request(Method::GET, route)).header(header::TE, "trailers");
        let request = build(request, Empty::new())?;
        self.runtime.block_on(async {
            let mut answer = self.exchange(request).await?;
            if !answer.status().is_success() {
                return self.read(answer).await.map(drop);
            }
            while let Some(frame) = answer.frame().await {
                let frame = frame.map_err(|error| self.broken(error))?;
                if let Some(failure) = frame.trailers_ref().and_then(|all| all.get(ERROR_TRAILER)) {
                    let document = Document(String::from_utf8_lossy(failure.as_bytes()).into());
                    return Err(Error::from_answer(
                        StatusCode::INTERNAL_SERVER_ERROR,
                        document,
                    ));
                }
                if let Some(warning) = frame
                    .trailers_ref()
                    .and_then(|all| all.get(WARNING_TRAILER))
                {
                    eprintln!(
                        "awc: warning: {}",
                        Visible(&String::from_utf8_lossy(warning.as_bytes()))
                    );
                }
                frame.data_ref().map_or(Ok(()), |piece| take(piece))?;
            }
            Ok(())
        })
    }
}
