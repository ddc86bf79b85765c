//! A proxy that delays each request, to imitate the latency of a remote bucket. It keeps connections
//! alive, and does not limit bandwidth.

use std::{
    io::{self, Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    thread,
    time::Duration,
};

/// Starts the proxy in the calling thread's network namespace, and returns its address. The proxy runs
/// until the process exits.
pub(crate) fn start(server: SocketAddr, delay: Duration) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            thread::spawn(move || relay(&client, &TcpStream::connect(server)?, delay));
        }
    });
    address
}

/// Relays one connection without parsing HTTP. The first bytes that the client sends after an answer
/// are taken for a new request, and are delayed.
fn relay(client: &TcpStream, server: &TcpStream, delay: Duration) -> io::Result<()> {
    let is_answered = AtomicBool::new(true);
    thread::scope(|scope| {
        scope.spawn(|| pump(server, client, || is_answered.store(true, SeqCst)));
        pump(client, server, || {
            if is_answered.swap(false, SeqCst) {
                thread::sleep(delay);
            }
        })
    })
}

fn pump(mut from: &TcpStream, mut to: &TcpStream, before_each: impl Fn()) -> io::Result<()> {
    to.set_nodelay(true)?;
    let mut buffer = vec![0; 256 << 10];
    while let Ok(count @ 1..) = from.read(&mut buffer) {
        before_each();
        to.write_all(&buffer[..count])?;
    }
    to.shutdown(Shutdown::Write)
}
