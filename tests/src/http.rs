//! Plain HTTP on the daemon's socket, as any user, for what `awc` would never send.

use crate::{Daemon, test_timeout};
use rustix::process::{Gid, Uid};
use rustix::thread::{set_thread_gid, set_thread_groups, set_thread_uid};
use serde_json::Value;
use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::thread;

/// An answer with a JSON body.
#[derive(Debug)]
pub struct Reply {
    /// The HTTP status.
    pub status: u16,
    /// The headers, by their names in lower case.
    pub headers: HashMap<String, String>,
    /// The JSON document, or null if the answer has no body.
    pub body: Value,
}

/// One connection, which can carry many requests.
pub struct Connection(BufReader<UnixStream>);

impl Connection {
    /// Connects as this user and the group of the same number.
    pub fn open(daemon: &Daemon, uid: u32) -> Self {
        let socket = &daemon.socket();
        // These calls change the ids of one thread only, and that thread ends after connecting.
        let connect = || {
            if uid != 0 {
                set_thread_groups(&[]).unwrap();
                set_thread_gid(Gid::from_raw(uid)).unwrap();
                set_thread_uid(Uid::from_raw(uid)).unwrap();
            }
            UnixStream::connect(socket).unwrap()
        };
        let stream = match uid {
            0 => connect(),
            _ => thread::scope(|scope| scope.spawn(connect).join().unwrap()),
        };
        stream.set_read_timeout(Some(test_timeout())).unwrap();
        Self(BufReader::new(stream))
    }

    /// Sends these bytes. The daemon may have answered and closed already.
    pub fn send(mut self, text: &str) -> Self {
        self.write(text);
        self
    }

    /// Sends a request with no body, and reads its answer.
    #[track_caller]
    pub fn get(&mut self, path: &str) -> Reply {
        self.write(&format!("GET {path} HTTP/1.1\r\n\r\n"));
        self.reply()
    }

    /// Sends a request with this document, and reads its answer.
    #[track_caller]
    pub fn post(&mut self, path: &str, body: &Value) -> Reply {
        let body = body.to_string();
        self.write(&format!(
            "POST {path} HTTP/1.1\r\ncontent-type: application/json\r\ncontent-length: {}\r\n\r\n{body}",
            body.len()
        ));
        self.reply()
    }

    /// Reads one answer.
    #[track_caller]
    pub fn reply(&mut self) -> Reply {
        let lines = (&mut self.0).lines().map(Result::unwrap);
        let mut head = lines.take_while(|line| !line.is_empty());
        let status = head.next().expect("the daemon closed the connection");
        let header = |line: String| {
            let (name, value) = line.split_once(": ").unwrap();
            (name.to_lowercase(), value.to_owned())
        };
        let headers: HashMap<_, _> = head.map(header).collect();
        // A stream is left unread.
        let length = headers.get("content-length");
        let mut body = vec![0; length.map_or(0, |length| length.parse().unwrap())];
        self.0.read_exact(&mut body).unwrap();
        Reply {
            status: status.split(' ').nth(1).unwrap().parse().unwrap(),
            headers,
            body: match body.is_empty() {
                true => Value::Null,
                false => serde_json::from_slice(&body).unwrap(),
            },
        }
    }

    /// Waits for the daemon to close the connection, and returns whether it sent no answer.
    pub fn ends_in_silence(mut self) -> bool {
        self.0.fill_buf().is_ok_and(<[u8]>::is_empty)
    }

    fn write(&mut self, text: &str) {
        self.0.get_mut().write_all(text.as_bytes()).ok();
    }
}
