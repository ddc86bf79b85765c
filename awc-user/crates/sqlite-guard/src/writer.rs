//! The writer task: a thread that commits queued writes in batches, each write in its own savepoint.
//! A write is answered only after its batch has committed or rolled back.

use std::{
    collections::VecDeque,
    io,
    panic::{self, AssertUnwindSafe},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    thread,
    time::{Duration, Instant},
};

use tokio::sync::{mpsc, oneshot};

use crate::{Database, Error, Result, Transaction};

pub(crate) const QUEUE_CAPACITY: usize = 4096;
const MAX_BATCH: usize = 1024;
/// This is well under the shortest deadline, so that others waiting for the lease do not time out.
const BATCH_TIME: Duration = Duration::from_millis(25);

/// Queues writes for a dedicated thread. It works under any async runtime, or none.
///
/// Writes run in the order queued, and those that are waiting share one commit. One that fails or
/// panics is undone alone, unless it ends the whole transaction (`SQLITE_FULL`, `OR ROLLBACK`, a
/// deferred constraint): then every write in the batch gets an error. A queued write runs even if its
/// future is dropped. The thread ends when the last clone is dropped and the queue is empty.
#[derive(Clone, Debug)]
pub struct Writer(mpsc::Sender<Box<dyn Job>>);

/// The outcome of a queued write. Await it, or call [`wait`](Self::wait).
#[derive(Debug)]
pub struct Pending<T, E = Error>(oneshot::Receiver<Result<T, E>>);

fn stopped() -> Error {
    Error::WriterStopped(Arc::new(io::ErrorKind::BrokenPipe.into()))
}

impl<T, E: From<Error>> Pending<T, E> {
    /// Blocks until the write is committed or has failed.
    ///
    /// # Panics
    ///
    /// If called from a tokio task.
    pub fn wait(self) -> Result<T, E> {
        self.0.blocking_recv().map_err(|_| stopped())?
    }
}

impl<T, E: From<Error>> Future for Pending<T, E> {
    type Output = Result<T, E>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let polled = Pin::new(&mut self.0).poll(context);
        polled.map(|reply| reply.map_err(|_| stopped())?)
    }
}

impl Database {
    /// Starts a writer task. Start one and clone it: separate tasks do not share commits.
    pub fn writer(&self) -> Result<Writer> {
        let (sender, receiver) = mpsc::channel(QUEUE_CAPACITY);
        let db = self.clone();
        let spawned = thread::Builder::new()
            .name("sqlite-writer".into())
            .spawn(move || serve(&db, receiver));
        spawned.map_err(|cause| Error::WriterStopped(Arc::new(cause)))?;
        Ok(Writer(sender))
    }
}

impl Writer {
    /// Queues `body`, waiting for room, and resolves once it is committed or has failed.
    pub async fn write<T, E, F>(&self, body: F) -> Result<T, E>
    where
        F: FnOnce(&Transaction<'_>) -> Result<T, E> + Send + 'static,
        T: Send + 'static,
        E: From<Error> + Send + 'static,
    {
        let (job, pending) = job(body);
        self.0.send(job).await.map_err(|_| stopped())?;
        pending.await
    }

    /// Queues `body` without waiting, or fails with [`Error::QueueFull`].
    ///
    /// This lets one producer keep many writes in flight, so that they share commits.
    pub fn submit<T, E, F>(&self, body: F) -> Result<Pending<T, E>>
    where
        F: FnOnce(&Transaction<'_>) -> Result<T, E> + Send + 'static,
        T: Send + 'static,
        E: From<Error> + Send + 'static,
    {
        let (job, pending) = job(body);
        self.0.try_send(job).map_err(|error| match error {
            mpsc::error::TrySendError::Full(_) => Error::QueueFull,
            mpsc::error::TrySendError::Closed(_) => stopped(),
        })?;
        Ok(pending)
    }
}

trait Job: Send {
    fn run(&mut self, tx: &Transaction<'_>);
    fn answer(self: Box<Self>, commit: Result<()>);
}

struct Write<T, E, F> {
    body: Option<F>,
    outcome: Option<Result<T, E>>,
    ended_transaction: bool,
    reply: oneshot::Sender<Result<T, E>>,
}

fn job<T, E, F>(body: F) -> (Box<dyn Job>, Pending<T, E>)
where
    Write<T, E, F>: Job + 'static,
{
    let (reply, receiver) = oneshot::channel();
    let write = Write {
        body: Some(body),
        outcome: None,
        ended_transaction: false,
        reply,
    };
    (Box::new(write), Pending(receiver))
}

impl<T: Send, E: From<Error> + Send, F> Job for Write<T, E, F>
where
    F: FnOnce(&Transaction<'_>) -> Result<T, E> + Send,
{
    fn run(&mut self, tx: &Transaction<'_>) {
        self.outcome = self.body.take().map(|body| {
            let outcome = panic::catch_unwind(AssertUnwindSafe(|| tx.savepoint(body)));
            outcome.unwrap_or_else(|_| Err(Error::Panicked.into()))
        });
        self.ended_transaction = tx.session().still_open().is_err();
    }

    fn answer(self: Box<Self>, commit: Result<()>) {
        let outcome = match (self.outcome, commit) {
            (Some(outcome), Ok(())) => outcome,
            (Some(Err(own)), Err(Error::RolledBack)) if self.ended_transaction => Err(own),
            // Even a write's own error may rest on rows of this batch that were never committed.
            (_, Err(error)) => Err(error.into()),
            (None, Ok(())) => Err(stopped().into()),
        };
        // The caller may have stopped listening.
        let _ = self.reply.send(outcome);
    }
}

fn serve(db: &Database, mut receiver: mpsc::Receiver<Box<dyn Job>>) {
    let mut jobs = VecDeque::new();
    loop {
        if jobs.is_empty() {
            let Some(job) = receiver.blocking_recv() else {
                return;
            };
            jobs.push_back(job);
        }
        jobs.extend(std::iter::from_fn(|| receiver.try_recv().ok()).take(MAX_BATCH - jobs.len()));
        let mut ran = 0;
        let commit = db.write(|tx| {
            let started = Instant::now();
            // Sampling between writes keeps a batch from going much further past the reserve than one
            // write could. The rest wait for the next transaction, which is refused.
            let guard = db.pool.guard.as_ref();
            let has_room = || guard.is_none_or(|guard| guard.sample(0).is_ok());
            for job in &mut jobs {
                if ran > 0 && (started.elapsed() > BATCH_TIME || !has_room()) {
                    break;
                }
                ran += 1;
                job.run(tx);
                tx.session().still_open()?;
            }
            Ok(())
        });
        // A batch that was not admitted fails whole, so that its writes do not each wait for a
        // deadline.
        let answered = if ran == 0 { jobs.len() } else { ran };
        for job in jobs.drain(..answered) {
            job.answer(commit.clone());
        }
    }
}
