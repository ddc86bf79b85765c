//! Descriptors that must outlive the daemon, by name. `docs/restarts.md` says what for.
//!
//! Each is handed over as soon as it exists, since SIGKILL leaves no time for that. It goes to
//! systemd's store if there is a service manager, and to a holder process unless that store is
//! known to have room. A holder runs only while there is a FUSE connection to keep open.

mod holder;
mod link;
mod store;

use std::{
    collections::BTreeMap,
    fs::File,
    io,
    os::unix::fs::FileTypeExt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

pub(crate) use self::holder::{Site, hold};
use self::link::{Link, Message};
use awc_sys::process::spawn_vital;

/// A holder that dies sooner is not replaced sooner.
const LEAST_LIFE: Duration = Duration::from_secs(1);

/// Clones are one fd_store.
#[derive(Clone)]
pub(crate) struct FdStore(Arc<Shared>);

struct Shared {
    store_capacity: usize,
    is_closed: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    files: BTreeMap<String, Arc<File>>,
    /// Unknown until the state directory is this daemon's.
    site: Option<Site>,
    holder: Option<Arc<Link>>,
}

impl FdStore {
    /// Starts with what systemd has handed back.
    pub(crate) fn new(stored: Vec<(String, File)>) -> Self {
        let files = stored.into_iter().map(|(name, file)| (name, file.into()));
        Self(Arc::new(Shared {
            store_capacity: store::capacity(),
            is_closed: false.into(),
            state: Mutex::new(State {
                files: files.collect(),
                ..State::default()
            }),
        }))
    }

    /// Adds what an earlier daemon's holder has, and goes on with that holder. This call blocks.
    pub(crate) fn take_over(&self, site: Site) {
        let state = &mut *self.0.state.lock();
        let stored = state.files.clone();
        let mut inherit = |link: &Link| {
            while let Some(Message::Keep(name, file)) = link.receive()? {
                state.files.entry(name).or_insert_with_key(|name| {
                    store::keep(name, &file);
                    file
                });
            }
            link.send_all(&stored)
        };
        if let Ok(link) = site.connect() {
            match inherit(&link).and_then(|()| self.watch(link, || ())) {
                Ok(link) => state.holder = Some(link),
                Err(error) => tracing::warn!(%error, "the last daemon's holder does not answer"),
            }
        }
        state.site = Some(site);
        self.settle(state);
    }

    pub(crate) fn names(&self) -> Vec<String> {
        self.0.state.lock().files.keys().cloned().collect()
    }

    pub(crate) fn get(&self, name: &str) -> Option<Arc<File>> {
        self.0.state.lock().files.get(name).cloned()
    }

    /// From its return on, the file survives this daemon, or the log says why not. The name must
    /// be printable ASCII without `:`.
    pub(crate) fn keep(&self, name: &str, file: &Arc<File>) {
        if self.get(name).is_some() {
            self.release(name);
        }
        self.change(Message::Keep(name.into(), file.clone()));
    }

    pub(crate) fn release(&self, name: &str) {
        self.change(Message::Release(name.into()));
    }

    /// From now on all is the next daemon's, whatever this one drops on its way out.
    pub(crate) fn close(&self) {
        self.0.is_closed.store(true, SeqCst);
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.0.is_closed.load(SeqCst)
    }

    fn change(&self, message: Message) {
        let state = &mut *self.0.state.lock();
        if self.is_closed() {
            return;
        }
        match &message {
            Message::Keep(name, file) => store::keep(name, file),
            Message::Release(name) => store::release(name),
        }
        if state
            .holder
            .as_ref()
            .is_some_and(|link| link.send(&message).is_err())
        {
            state.holder.take().inspect(|link| link.hang_up());
        }
        message.apply(&mut state.files);
        self.settle(state);
    }

    /// Starts a holder or lets one go, if that is due.
    fn settle(&self, state: &mut State) {
        let Some(site) = &state.site else { return };
        if !state.files.values().any(|file| is_connection(file)) {
            if let Some(link) = state.holder.take() {
                link.hang_up();
                site.vacate();
            }
        } else if state.holder.is_none() && state.files.len() > self.0.store_capacity {
            let started = site.start().and_then(|(link, mut child)| {
                let link = self.watch(link, move || drop(child.wait()))?;
                (link.send_all(&state.files)).inspect_err(|_| link.hang_up())?;
                Ok(link)
            });
            state.holder = started
                .inspect_err(|error| {
                    tracing::error!(%error, "cannot start a holder, so a restart may break mounts");
                })
                .ok();
        }
    }

    /// Replaces the holder if it dies.
    fn watch(&self, link: Link, reap: impl FnOnce() + Send + 'static) -> io::Result<Arc<Link>> {
        let (link, started) = (Arc::new(link), Instant::now());
        let (fd_store, watched) = (self.clone(), link.clone());
        spawn_vital("fd_store", move || {
            watched.wait_for_end();
            reap();
            thread::sleep(LEAST_LIFE.saturating_sub(started.elapsed()));
            let state = &mut *fd_store.0.state.lock();
            let is_ours = |link: &mut Arc<Link>| Arc::ptr_eq(link, &watched);
            if state.holder.take_if(is_ours).is_some() {
                tracing::warn!("the holder has died; starting another");
            }
            fd_store.settle(state);
        })?;
        Ok(link)
    }
}

/// The other files describe connections, or matter too little to keep a process for.
fn is_connection(file: &File) -> bool {
    (file.metadata()).is_ok_and(|status| status.file_type().is_char_device())
}
