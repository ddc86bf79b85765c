//! One FUSE connection. Each request gets a reply from this daemon or the next.

use std::{
    fs::File,
    io::{self, IoSlice, Write},
    panic::AssertUnwindSafe,
    sync::Arc,
    thread::{self, JoinHandle},
    time::Duration,
};

use bytes::Bytes;
use fuse_backend_rs::abi::fuse_abi::OutHeader;
use futures_util::FutureExt;
use tokio::runtime::Handle;
use vm_memory::ByteValued;

use super::{
    aliases::Aliases,
    answer::answer,
    error::Failure,
    estate::Estate,
    journal::{Journal, Place},
    port::Port,
    reception::{Opening, Reception},
    slots::Slots,
    view::Views,
    wire::{Operation, REQUEST_BYTES, Request},
};
use crate::fd_store::FdStore;
use awc_snapshot::BlockSource;
use awc_sys::{fuse, process::take_usual_priority};

/// How often a full journal is looked at. Its requests are all waiting for the store.
const FULL_PAUSE: Duration = Duration::from_millis(5);

/// Dropping it stops the reading of requests, and leaves the connection open.
pub(super) struct Connection(Option<(Opening, JoinHandle<()>)>);

struct Channel {
    port: Port,
    device: Arc<File>,
    journal: Journal,
    slots: Slots,
    aliases: Aliases,
    fd_store: FdStore,
}

impl Connection {
    /// Starts with the requests that an earlier daemon had read and not answered.
    pub(super) fn serve<S: BlockSource + 'static>(
        runtime: &Handle,
        port: &Port,
        estate: &Estate,
        views: Arc<Views<S>>,
    ) -> io::Result<Self> {
        fuse::stop_blocking(&estate.device)?;
        let (journal, unanswered) = Journal::open(&estate.journal)?;
        let channel = Arc::new(Channel {
            port: port.clone(),
            device: estate.device.clone(),
            journal,
            slots: Slots::new(),
            aliases: Aliases::new(&estate.mount_point),
            fd_store: estate.fd_store.clone(),
        });
        let (runtime, (reception, opening)) = (runtime.clone(), Reception::new()?);
        let reader = thread::Builder::new()
            .name("lower-reader".into())
            .spawn(move || {
                take_usual_priority();
                let _context = runtime.enter();
                for place in unanswered {
                    dispatch(&channel, &views, place);
                }
                read_requests(&channel, &views, reception);
            })?;
        Ok(Self(Some((opening, reader))))
    }

    pub(super) fn is_open(&self) -> bool {
        (self.0.as_ref()).is_some_and(|(_, reader)| !reader.is_finished())
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if let Some((opening, reader)) = self.0.take() {
            drop(opening);
            drop(reader.join());
        }
    }
}

fn read_requests<S: BlockSource + 'static>(
    channel: &Arc<Channel>,
    views: &Arc<Views<S>>,
    mut reception: Reception,
) {
    let (
        mut rest,
        Channel {
            device, journal, ..
        },
    ) = (vec![0; REQUEST_BYTES], &**channel);
    while !reception.is_over() {
        let Some(place) = journal.take() else {
            thread::sleep(FULL_PAUSE);
            continue;
        };
        match reception.receive(device, || journal.read(device, &place, &mut rest)) {
            Some(Ok(())) => dispatch(channel, views, place),
            Some(Err(error)) => {
                return tracing::info!(tenant = %channel.port.tenant, %error, "a lower has closed");
            }
            None => {}
        }
    }
}

/// Answers on this thread if that takes no waiting, which saves waking another.
fn dispatch<S: BlockSource + 'static>(channel: &Arc<Channel>, views: &Arc<Views<S>>, place: Place) {
    let Some(request) = channel.journal.request(&place) else {
        return channel.journal.free(&place);
    };
    let mut reply = Reply {
        channel: channel.clone(),
        place,
        request,
        outcome: Err(Failure::Abandoned),
    };
    if !channel.port.has_xattrs && matches!(reply.request.operation, Operation::Getxattr { .. }) {
        reply.outcome = Err(Failure::Unsupported);
        return drop(reply);
    }
    let views = views.clone();
    let work = async move {
        reply.outcome = reply.channel.answer(&views, &reply.request).await;
        drop(reply);
    };
    let mut work = Box::pin(AssertUnwindSafe(work).catch_unwind().map(drop));
    if work.as_mut().now_or_never().is_none() {
        tokio::spawn(work);
    }
}

impl Channel {
    async fn answer<S: BlockSource>(
        &self,
        views: &Views<S>,
        request: &Request,
    ) -> Result<Bytes, Failure> {
        let body = self.slots.run(|| answer(views, request)).await?;
        if matches!(&request.operation, Operation::Lookup(name) if **name == *b".") {
            let looked_up = Box::pin(self.aliases.look_up(request.node)).await;
            looked_up.map_err(Failure::Alias)?;
        }
        Ok(body)
    }
}

/// Sent on drop, so that not even a panic leaves a process waiting.
struct Reply {
    channel: Arc<Channel>,
    /// Taken until the reply has been sent.
    place: Place,
    request: Request,
    outcome: Result<Bytes, Failure>,
}

impl Drop for Reply {
    fn drop(&mut self) {
        let tenant = &self.channel.port.tenant;
        let (errno, body) = match &self.outcome {
            Ok(body) => (0, &body[..]),
            // Our stopping may be the cause, so the next daemon gets its try.
            Err(failure) if failure.is_fault() && self.channel.fd_store.is_closed() => return,
            Err(failure) => {
                if failure.is_fault() {
                    tracing::warn!(%tenant, error = %failure, "a read in a workspace failed");
                }
                (failure.errno(&self.request), &[][..])
            }
        };
        let header = OutHeader {
            len: u32::try_from(size_of::<OutHeader>() + body.len()).unwrap_or(u32::MAX),
            error: -errno,
            unique: self.request.unique,
        };
        let message = [IoSlice::new(header.as_slice()), IoSlice::new(body)];
        // ENOENT: the connection has ended, or the last daemon was killed just after it had replied.
        if let Err(error) = (&*self.channel.device).write_vectored(&message)
            && error.kind() != io::ErrorKind::NotFound
        {
            tracing::warn!(%tenant, %error, "the kernel refused a reply");
        }
        self.channel.journal.free(&self.place);
    }
}
