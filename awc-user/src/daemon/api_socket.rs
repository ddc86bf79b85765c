//! The API's socket, or the fallback socket for as long as the socket's volume is full or hung.

use std::{io, sync::Arc};

use awc_protocol::fallback_socket::{FallbackSocket, Taken};
use tokio::{
    task::{JoinHandle, spawn_blocking},
    time::timeout,
};

use super::{DISK_WAIT, Error};
use crate::{
    config::Config,
    frontends::http::{Server, Socket, SocketError},
};

pub(super) enum ApiSocket {
    Open(Socket),
    Waiting(
        JoinHandle<Result<Socket, SocketError>>,
        Option<FallbackSocket>,
    ),
}

impl ApiSocket {
    pub(super) async fn open(config: &Arc<Config>) -> Result<Self, Error> {
        let path = &config.socket;
        let fallback =
            FallbackSocket::claim(path).map_err(|Taken| SocketError::InUse(path.clone()))?;
        let config = config.clone();
        let mut binding =
            spawn_blocking(move || Socket::bind(&config.socket, config.socket_group.as_deref()));
        match timeout(DISK_WAIT, &mut binding).await {
            Ok(bound) => Ok(Self::Open(bound.map_err(io::Error::other)??)),
            Err(_) => {
                tracing::warn!(socket = ?path, "its volume is full or slow; serving only status and metrics until it can be created");
                Ok(Self::Waiting(binding, fallback))
            }
        }
    }

    /// Serves until dropped.
    pub(super) async fn serve(self, server: &Server) -> Result<(), Error> {
        let socket = match self {
            Self::Open(socket) => socket,
            Self::Waiting(binding, fallback) => {
                let meanwhile = async { server.serve_status(fallback.as_ref()?).await.err() };
                let socket = tokio::select! {
                    bound = binding => bound.map_err(io::Error::other)??,
                    Some(error) = meanwhile => return Err(error.into()),
                };
                tracing::info!("the socket has been created");
                socket
            }
        };
        Ok(server.serve(&socket).await?)
    }
}
