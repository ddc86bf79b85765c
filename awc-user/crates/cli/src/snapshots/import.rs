//! `awc import`: reads the source with the user's own rights, and streams it as a plain tar. If the
//! source fails, the request is broken off, so that the daemon publishes nothing.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;
use std::path::Path;
use std::thread;

use bytes::Bytes;
use futures_util::stream;
use http_body_util::StreamBody;
use hyper::body::Frame;
use tokio::sync::{mpsc, oneshot};

use crate::client::{Client, Document};
use crate::error::Error;
use awc_snapshot::{stream_directory, stream_tar};

type Piece = io::Result<Frame<Bytes>>;

pub(super) fn send(
    client: &Client,
    route: &str,
    key: Option<&str>,
    source: &Path,
) -> Result<Document, Error> {
    let unreadable = |cause| Error::File("read", source.into(), cause);
    let input = match source == Path::new("-") {
        true => io::stdin().as_fd().try_clone_to_owned().map(File::from),
        false => File::open(source),
    };
    let input = input.map_err(unreadable)?;
    if input.is_terminal() {
        return Err(Error::Usage(
            "a tar cannot come from a terminal; pipe one in, or name a file".into(),
        ));
    }
    let metadata = input.metadata().map_err(unreadable)?;
    let bar = super::progress(metadata.is_file().then_some(metadata.len()));

    let (out, mut pieces) = mpsc::channel(4);
    let (fail, mut failed) = oneshot::channel();
    let (path, progress) = (source.to_owned(), bar.downgrade());
    // Never joined: after a refusal it may be waiting for a pipe.
    thread::spawn(move || {
        let progress = |bytes| progress.upgrade().iter().for_each(|bar| bar.inc(bytes));
        let writer = Pieces(&out);
        let streamed = match metadata.is_dir() {
            true => stream_directory(&path, writer, progress),
            false => stream_tar(input, writer, progress),
        };
        // An error of output only means that the request has ended.
        if let Err(error) = streamed
            && !matches!(error, awc_snapshot::Error::Output(_))
        {
            let _ = fail.send(error);
            let _ = out.blocking_send(Err(io::ErrorKind::Other.into()));
        }
    });
    let body = StreamBody::new(stream::poll_fn(move |context| pieces.poll_recv(context)));
    let answer = client.upload(route, key, body);
    match (answer, failed.try_recv()) {
        (Err(Error::Connection(..)), Ok(cause)) => Err(Error::Source(cause)),
        (answer, _) => answer,
    }
}

struct Pieces<'a>(&'a mpsc::Sender<Piece>);

impl Write for Pieces<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let sent = self
            .0
            .blocking_send(Ok(Frame::data(Bytes::copy_from_slice(bytes))));
        sent.map(|()| bytes.len())
            .map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
