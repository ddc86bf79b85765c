//! One tenant's 200 connections: a quarter never finish a request, and the rest ask without pause.

use crate::{Connection, Daemon};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::{self, JoinHandle};

const UNFINISHED: [&str; 2] = [
    "GET /v1/status HTTP/1.1\r\nhost: a",
    "GET /v1/status HTTP/1.1\r\ncontent-length: 100\r\n\r\n{",
];

#[derive(Default)]
struct Tally {
    stopped: AtomicBool,
    served: AtomicU64,
    refused: AtomicU64,
}

/// It floods until dropped.
pub struct Flood {
    tally: Arc<Tally>,
    askers: Vec<JoinHandle<()>>,
    _unfinished: Vec<Connection>,
}

impl Flood {
    /// How many connections it holds.
    pub const CONNECTIONS: usize = 200;

    /// Opens them all as `uid`.
    pub fn start(daemon: &Daemon, uid: u32) -> Self {
        let mut connections =
            Vec::from_iter((0..Self::CONNECTIONS).map(|_| Connection::open(daemon, uid)));
        let unfinished = connections.split_off(Self::CONNECTIONS * 3 / 4).into_iter();
        let unfinished = unfinished.zip(UNFINISHED.iter().cycle());
        let unfinished = unfinished
            .map(|(connection, start)| connection.send(start))
            .collect();
        let tally = Arc::<Tally>::default();
        let paths = ["/v1/status", "/v1/tenants", "/v1/limits"]
            .into_iter()
            .cycle();
        let askers = connections
            .into_iter()
            .zip(paths)
            .map(|(mut connection, path)| {
                let tally = tally.clone();
                thread::spawn(move || {
                    while !tally.stopped.load(Relaxed) {
                        let reply = connection.get(path);
                        match reply.status {
                            200 => tally.served.fetch_add(1, Relaxed),
                            429 => tally.refused.fetch_add(1, Relaxed),
                            _ => panic!("{reply:?}"),
                        };
                    }
                })
            });
        Self {
            askers: askers.collect(),
            tally,
            _unfinished: unfinished,
        }
    }

    /// The requests served and refused so far.
    pub fn counts(&self) -> (u64, u64) {
        (
            self.tally.served.load(Relaxed),
            self.tally.refused.load(Relaxed),
        )
    }

    /// Waits for the answers under way, closes every connection, and returns the final counts.
    pub fn stop(mut self) -> (u64, u64) {
        self.tally.stopped.store(true, Relaxed);
        self.askers
            .drain(..)
            .for_each(|asker| asker.join().unwrap());
        self.counts()
    }
}

impl Drop for Flood {
    fn drop(&mut self) {
        self.tally.stopped.store(true, Relaxed);
    }
}
