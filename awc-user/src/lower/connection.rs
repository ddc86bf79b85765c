//! One tenant's FUSE connection. Each request becomes a task, and gets a reply from this daemon or
//! the next.

use std::{
    fs::File,
    io::{self, IoSlice, Write},
    sync::Arc,
};

use bytes::Bytes;
use fuse_backend_rs::abi::fuse_abi::OutHeader;
use tokio::{io::unix::AsyncFd, runtime::Handle, task::JoinHandle};
use vm_memory::ByteValued;

use super::{
    answer::answer,
    error::Failure,
    estate::Estate,
    journal::{Journal, Place},
    slots::Slots,
    view::Views,
    wire::{REQUEST_BYTES, Request},
};
use crate::{custody::Custody, snapshot::BlockSource, sys::fuse, tenant::TenantId};

pub(super) struct Connection {
    reader: JoinHandle<()>,
}

struct Channel {
    tenant: TenantId,
    device: AsyncFd<Arc<File>>,
    journal: Journal,
    slots: Slots,
    custody: Custody,
}

impl Connection {
    /// Starts with the requests that an earlier daemon had read and not answered.
    pub(super) fn serve<S: BlockSource + 'static>(
        runtime: &Handle,
        tenant: &TenantId,
        estate: &Estate,
        views: Arc<Views<S>>,
    ) -> io::Result<Self> {
        let _context = runtime.enter();
        let (journal, unanswered) = Journal::open(&estate.journal)?;
        let channel = Arc::new(Channel {
            tenant: tenant.clone(),
            device: fuse::register(estate.device.clone())?,
            journal,
            slots: Slots::new(),
            custody: estate.custody.clone(),
        });
        for place in unanswered {
            dispatch(&channel, &views, place);
        }
        let reader = runtime.spawn(read_requests(channel, views));
        Ok(Self { reader })
    }

    pub(super) fn is_open(&self) -> bool {
        !self.reader.is_finished()
    }
}

async fn read_requests<S: BlockSource + 'static>(channel: Arc<Channel>, views: Arc<Views<S>>) {
    let mut rest = vec![0; REQUEST_BYTES];
    loop {
        let place = channel.journal.take().await;
        let read = |device: &Arc<File>| channel.journal.read(device, &place, &mut rest);
        match channel.device.async_io(fuse::REQUEST_OR_END, read).await {
            Ok(()) => dispatch(&channel, &views, place),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {
                channel.journal.free(&place)
            }
            Err(error) => {
                return tracing::info!(tenant = %channel.tenant, %error, "a lower has closed");
            }
        }
    }
}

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
    let views = views.clone();
    tokio::spawn(async move {
        let work = || answer(&views, &reply.request);
        reply.outcome = reply.channel.slots.run(work).await;
        drop(reply);
    });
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
        let tenant = &self.channel.tenant;
        let (errno, body) = match &self.outcome {
            Ok(body) => (0, &body[..]),
            // Our stopping may be the cause, so the next daemon gets its try.
            Err(failure) if failure.is_fault() && self.channel.custody.is_closed() => return,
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
        if let Err(error) = (&**self.channel.device.get_ref()).write_vectored(&message)
            && error.kind() != io::ErrorKind::NotFound
        {
            tracing::warn!(%tenant, %error, "the kernel refused a reply");
        }
        self.channel.journal.free(&self.place);
    }
}
