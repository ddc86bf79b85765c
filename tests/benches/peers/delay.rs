//! A proxy that holds each request for a while, as the way to a real bucket does. Connections are kept
//! alive, and bodies flow at full speed.

use std::{
    io::{self, Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    thread,
    time::Duration,
};

/// It lasts as long as the process, in the network namespace of the calling thread.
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

/// Whatever a client sends after an answer is the start of a request.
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
