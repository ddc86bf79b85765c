//! Requests whose body, or whose answer, is a stream of any length. They have no deadline.

use std::io;

use bytes::Bytes;
use futures_util::{TryStreamExt, stream};
use http_body_util::{BodyExt, Empty, StreamBody};
use hyper::{Method, body::Frame, header};
use tokio::sync::mpsc;

use super::{Client, Document, Error, build};
use crate::{ERROR_TRAILER, WARNING_TRAILER};

impl Client {
    /// Sends the pieces of a tar until their channel closes. An error in the channel breaks the
    /// request off. The daemon may answer before the tar has ended.
    pub fn upload(
        &self,
        route: &str,
        mut tar: mpsc::Receiver<io::Result<Bytes>>,
    ) -> Result<Document, Error> {
        let frames = stream::poll_fn(move |context| tar.poll_recv(context)).map_ok(Frame::data);
        let request = self.change(Method::PUT, route, "application/x-tar");
        let request = build(request, StreamBody::new(frames))?;
        (self.runtime).block_on(async { self.read(self.exchange(request).await?).await })
    }

    /// Passes each piece of the answer to `take`, and succeeds only if the answer was complete.
    /// Returns the daemon's warning about the answer, if it sent one.
    pub fn download<E: From<Error>>(
        &self,
        route: &str,
        mut take: impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<Option<String>, E> {
        let request = (self.request(Method::GET, route)).header(header::TE, "trailers");
        let request = build(request, Empty::new())?;
        self.runtime.block_on(async {
            let mut answer = self.exchange(request).await?;
            if !answer.status().is_success() {
                return Ok(self.read(answer).await.map(|_| None)?);
            }
            let mut warning = None;
            while let Some(frame) = answer.frame().await {
                let frame = frame.map_err(|error| self.broken(error))?;
                let trailer = |name| Some(frame.trailers_ref()?.get(name)?.as_bytes());
                if let Some(failure) = trailer(ERROR_TRAILER) {
                    return Err(Error::from_failure(Document::from_bytes(failure)).into());
                }
                if let Some(text) = trailer(WARNING_TRAILER) {
                    warning = Some(String::from_utf8_lossy(text).into());
                }
                frame.data_ref().map_or(Ok(()), |piece| take(piece))?;
            }
            Ok(warning)
        })
    }
}
