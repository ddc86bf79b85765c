//! One tenant's FUSE connection. Each request becomes a task, and gets exactly one reply.

use std::{
    fs::File,
    io::{self, IoSlice, Read, Write},
    os::fd::{AsFd, BorrowedFd},
    path::Path,
    sync::Arc,
};

use bytes::Bytes;
use fuse_backend_rs::abi::fuse_abi::OutHeader;
use tokio::{io::unix::AsyncFd, runtime::Handle, task::JoinHandle};
use vm_memory::ByteValued;

use super::{
    answer::answer,
    error::Failure,
    slots::Slots,
    view::Views,
    wire::{REQUEST_BYTES, Request},
};
use crate::{snapshot::BlockSource, sys::fuse, tenant::TenantId};

pub(super) struct Connection {
    channel: Arc<Channel>,
    reader: JoinHandle<()>,
}

struct Channel {
    tenant: TenantId,
    device: AsyncFd<File>,
    slots: Slots,
}

impl Connection {
    pub(super) fn mount<S: BlockSource + 'static>(
        runtime: &Handle,
        path: &Path,
        tenant: &TenantId,
        views: Arc<Views<S>>,
    ) -> io::Result<Self> {
        let _context = runtime.enter();
        let device = fuse::mount(path)?;
        let channel = Arc::new(Channel {
            tenant: tenant.clone(),
            device,
            slots: Slots::new(),
        });
        let reader = runtime.spawn(serve(channel.clone(), views));
        Ok(Self { channel, reader })
    }

    pub(super) fn device(&self) -> BorrowedFd<'_> {
        self.channel.device.as_fd()
    }

    pub(super) fn is_open(&self) -> bool {
        !self.reader.is_finished()
    }
}

async fn serve<S: BlockSource + 'static>(channel: Arc<Channel>, views: Arc<Views<S>>) {
    let mut buffer = vec![0; REQUEST_BYTES];
    loop {
        let read = |mut device: &File| device.read(&mut buffer);
        let length = match channel.device.async_io(fuse::REQUEST_OR_END, read).await {
            Ok(length) => length,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            Err(error) => {
                return tracing::info!(tenant = %channel.tenant, %error, "a lower has closed");
            }
        };
        let Some(request) = Request::parse(&buffer[..length]) else {
            continue;
        };
        let mut reply = Reply {
            channel: channel.clone(),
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
}

/// Sent on drop, so that not even a panic leaves a process waiting.
struct Reply {
    channel: Arc<Channel>,
    request: Request,
    outcome: Result<Bytes, Failure>,
}

impl Drop for Reply {
    fn drop(&mut self) {
        let tenant = &self.channel.tenant;
        let (errno, body) = match &self.outcome {
            Ok(body) => (0, &body[..]),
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
        // ENOENT: the connection has ended, and the request with it.
        if let Err(error) = self.channel.device.get_ref().write_vectored(&message)
            && error.kind() != io::ErrorKind::NotFound
        {
            tracing::warn!(%tenant, %error, "the kernel refused a reply");
        }
    }
}
