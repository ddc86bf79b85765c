//! An S3 server on loopback that holds objects in memory and fails as it is told to.

use std::{
    collections::BTreeMap,
    io::{self, BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    sync::{Arc, Mutex, MutexGuard},
    thread,
    time::Duration,
};

use super::{Credentials, Store, StoreConfig, TenantStore};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Fault {
    Status(u16),
    NoBucket,
    IgnoreRange,
    CutBody,
    /// The request takes effect, and the connection closes with no reply.
    LoseReply,
    /// Another writer creates the object just before.
    Forestall,
}

#[derive(Default)]
pub(super) struct State {
    pub objects: BTreeMap<String, Vec<u8>>,
    /// Each is spent on the first request whose method and path start with its text.
    pub faults: Vec<(String, Fault)>,
}

pub(super) struct MockS3 {
    state: Arc<Mutex<State>>,
    pub store: TenantStore,
}

impl MockS3 {
    pub(super) fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let config = StoreConfig {
            url: "s3://bucket".into(),
            endpoint: Some(format!("http://{}", listener.local_addr().unwrap())),
            region: None,
            credentials: Some(Credentials::Keys {
                id: "id".into(),
                secret: "secret".into(),
                token: None,
            }),
            retry_for: Duration::from_secs(60),
        };
        let state = Arc::<Mutex<State>>::default();
        let shared = state.clone();
        thread::spawn(move || {
            for connection in listener.incoming() {
                // A client that has what it needs hangs up.
                let _ = serve(&connection.unwrap(), &shared);
            }
        });
        Self {
            state,
            store: Store::open(&config).unwrap().tenant(&"t".parse().unwrap()),
        }
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub(super) fn inject(&self, method: &str, directory: &str, fault: Fault) {
        self.state()
            .faults
            .push((format!("{method} /bucket/tenants/t/{directory}/"), fault));
    }
}

fn serve(mut connection: &TcpStream, state: &Mutex<State>) -> io::Result<()> {
    let mut input = BufReader::new(connection);
    let head: Vec<String> = (&mut input)
        .lines()
        .map_while(Result::ok)
        .take_while(|line| !line.is_empty())
        .collect();
    let header = |name: &str| head.iter().find_map(|line| line.strip_prefix(name));
    let mut sent = vec![0; header("content-length: ").map_or(0, |length| length.parse().unwrap())];
    input.read_exact(&mut sent)?;
    let request = head.first().ok_or(io::ErrorKind::UnexpectedEof)?;
    let words: Vec<&str> = request.split(' ').collect();

    let State { objects, faults } = &mut *state.lock().unwrap();
    let fault = faults
        .iter()
        .position(|(start, _)| request.starts_with(start))
        .map(|at| faults.remove(at).1);
    if fault == Some(Fault::Forestall) {
        objects.insert(words[1].into(), b"another writer's".into());
    }
    let mut extra = String::new();
    let (status, body) = match (fault, words[0], objects.get(words[1])) {
        (Some(Fault::Status(status)), ..) => (status, Vec::new()),
        (Some(Fault::NoBucket), ..) => (404, b"<Error><Code>NoSuchBucket</Code></Error>".into()),
        (_, "PUT", Some(_)) if header("if-none-match: ").is_some() => (412, Vec::new()),
        (_, "PUT", _) => {
            objects.insert(words[1].into(), sent);
            (200, Vec::new())
        }
        (_, "DELETE", _) => {
            objects.remove(words[1]);
            (204, Vec::new())
        }
        (_, _, None) => (404, Vec::new()),
        (_, _, Some(object)) => {
            match header("range: bytes=").and_then(|range| range.split_once('-')) {
                Some((first, last)) if fault != Some(Fault::IgnoreRange) => {
                    let first: usize = first.parse().unwrap();
                    let last = last.parse::<usize>().unwrap().min(object.len() - 1);
                    extra = format!("content-range: bytes {first}-{last}/{}\r\n", object.len());
                    (206, object[first..=last].to_vec())
                }
                _ => (200, object.clone()),
            }
        }
    };
    if fault == Some(Fault::LoseReply) {
        return Ok(());
    }
    let length = body.len();
    write!(
        connection,
        "HTTP/1.1 {status} X\r\nconnection: close\r\netag: \"e\"\r\ncontent-length: {length}\r\n{extra}\r\n"
    )?;
    connection.write_all(
        &body[..if fault == Some(Fault::CutBody) {
            length / 2
        } else {
            length
        }],
    )
}
