//! The API's socket, or its stand-in for as long as the socket's volume is full or hung.

use std::{io, sync::Arc};

use tokio::{
    task::{JoinHandle, spawn_blocking},
    time::timeout,
};

use super::{DISK_WAIT, Error};
use crate::{
    api::{Server, Socket, SocketError},
    config::Config,
};
use awc_protocol::fallback_socket::{FallbackSocket, Taken};

pub(super) enum Door {
    Open(Socket),
    Waiting(
        JoinHandle<Result<Socket, SocketError>>,
        Option<FallbackSocket>,
    ),
}

impl Door {
    pub(super) async fn open(config: &Arc<Config>) -> Result<Self, Error> {
        let path = &config.socket;
        let stand_in =
            FallbackSocket::claim(path).map_err(|Taken| SocketError::InUse(path.clone()))?;
        let config = config.clone();
        let mut binding =
            spawn_blocking(move || Socket::bind(&config.socket, config.socket_group.as_deref()));
        match timeout(DISK_WAIT, &mut binding).await {
            Ok(bound) => Ok(Self::Open(bound.map_err(io::Error::other)??)),
            Err(_) => {
                tracing::warn!(socket = ?path, "its volume is full or slow; serving only status and metrics until it can be created");
                Ok(Self::Waiting(binding, stand_in))
            }
        }
    }

    /// Serves until dropped.
    pub(super) async fn serve(self, server: &Server) -> Result<(), Error> {
        let socket = match self {
            Self::Open(socket) => socket,
            Self::Waiting(binding, stand_in) => {
                let meanwhile = async { server.serve_status(stand_in.as_ref()?).await.err() };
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
