//! Floods the API from one tenant's 200 connections. A quarter of them never finish a request, and
//! the rest send requests without pause.

use crate::{Connection, Daemon};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::{self, JoinHandle};

const UNFINISHED: [&str; 2] = [
    "GET /v1/status HTTP/1.1\r\nhost: a",
    "GET /v1/status HTTP/1.1\r\ncontent-length: 100\r\n\r\n{",
];

#[derive(Default)]
struct Counters {
    stopped: AtomicBool,
    served: AtomicU64,
    refused: AtomicU64,
}

/// A flood of requests, which lasts until it is dropped.
pub struct Flood {
    counters: Arc<Counters>,
    clients: Vec<JoinHandle<()>>,
    _unfinished: Vec<Connection>,
}

impl Flood {
    /// The number of connections in a flood.
    pub const CONNECTIONS: usize = 200;

    /// Opens every connection as `uid`, and starts sending.
    pub fn start(daemon: &Daemon, uid: u32) -> Self {
        let mut connections =
            Vec::from_iter((0..Self::CONNECTIONS).map(|_| Connection::open(daemon, uid)));
        let unfinished = connections.split_off(Self::CONNECTIONS * 3 / 4).into_iter();
        let unfinished = unfinished.zip(UNFINISHED.iter().cycle());
        let unfinished = unfinished
            .map(|(connection, start)| connection.send(start))
            .collect();
        let counters = Arc::<Counters>::default();
        let paths = ["/v1/status", "/v1/tenants", "/v1/limits"]
            .into_iter()
            .cycle();
        let clients = connections
            .into_iter()
            .zip(paths)
            .map(|(mut connection, path)| {
                let counters = counters.clone();
                thread::spawn(move || {
                    while !counters.stopped.load(Relaxed) {
                        let reply = connection.get(path);
                        match reply.status {
                            200 => counters.served.fetch_add(1, Relaxed),
                            429 => counters.refused.fetch_add(1, Relaxed),
                            _ => panic!("{reply:?}"),
                        };
                    }
                })
            });
        Self {
            clients: clients.collect(),
            counters,
            _unfinished: unfinished,
        }
    }

    /// The requests served and refused so far.
    pub fn counts(&self) -> (u64, u64) {
        (
            self.counters.served.load(Relaxed),
            self.counters.refused.load(Relaxed),
        )
    }

    /// Waits for the answers under way, closes every connection, and returns the final counts.
    pub fn stop(mut self) -> (u64, u64) {
        self.counters.stopped.store(true, Relaxed);
        self.clients
            .drain(..)
            .for_each(|client| client.join().unwrap());
        self.counts()
    }
}

impl Drop for Flood {
    fn drop(&mut self) {
        self.counters.stopped.store(true, Relaxed);
    }
}
