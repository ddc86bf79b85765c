//! `awc top`: the terminal and the threads that feed it. The daemon and the keyboard are read on
//! separate threads, so a hung daemon never delays a key.

mod bars;
mod files;
mod latency;
mod rates;
mod state;
mod tenants;
#[cfg(test)]
mod tests;
mod view;
mod volumes;

use std::{
    env,
    io::{self, IsTerminal},
    process::ExitCode,
    sync::mpsc::{self, Receiver, SyncSender},
    thread,
    time::Duration,
};

use awc_protocol::client::{self, Client};
use ratatui::crossterm::event::{self, Event};
use tokio::signal::unix::{SignalKind, signal};

use crate::error::Error;
use state::{Sample, State};

/// The first interval is short, so that there are rates to show almost at once.
const FIRST_INTERVAL: Duration = Duration::from_millis(300);
const INTERVAL: Duration = Duration::from_secs(1);

enum Message {
    Poll(Result<Box<Sample>, Error>),
    Input(io::Result<Event>),
    Stop,
}

pub(super) fn run(client: Client) -> Result<ExitCode, Error> {
    if !io::stdin().is_terminal() || !io::stdout().is_terminal() {
        return Err(Error::Usage(
            "`awc top` needs a terminal. In a script or a pipe, use `awc tenants`.".to_owned(),
        ));
    }
    let state = State::new(poll(&client)?);
    let (sender, messages) = mpsc::sync_channel(0);
    stop_on_signal(sender.clone()).map_err(|error| Error::Local("handle signals", error))?;
    keep_polling(client, sender.clone());
    show(state, sender, &messages).map_err(|error| Error::Local("use the terminal", error))?;
    Ok(ExitCode::SUCCESS)
}

fn poll(client: &Client) -> Result<Sample, Error> {
    Ok(Sample {
        status: client.get(client::STATUS)?.parse()?,
        tenants: client.get(client::TENANTS)?.parse()?,
        // The rest is still worth showing to a caller who may not see devices.
        devices: match client.get("/v1/devices") {
            Err(refused @ client::Error::Refused { .. }) => Err(refused.to_string()),
            answer => Ok(answer?.parse()?),
        },
    })
}

fn keep_polling(client: Client, sender: SyncSender<Message>) {
    thread::spawn(move || {
        thread::sleep(FIRST_INTERVAL);
        while sender
            .send(Message::Poll(poll(&client).map(Box::new)))
            .is_ok()
        {
            thread::sleep(INTERVAL);
        }
    });
}

/// Left to their default, these signals would leave the terminal in raw mode.
fn stop_on_signal(sender: SyncSender<Message>) -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_io()
        .build()?;
    let context = runtime.enter();
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    drop(context);
    thread::spawn(move || {
        runtime.block_on(async {
            tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
        });
        // The receiver is gone only if `top` is already exiting.
        let _ = sender.send(Message::Stop);
    });
    Ok(())
}

/// Restores the terminal when dropped. On a panic, ratatui's hook has already done that.
struct RestoreTerminal;

impl Drop for RestoreTerminal {
    fn drop(&mut self) {
        // If this fails, the terminal is gone and cannot show an error either.
        let _ = ratatui::try_restore();
    }
}

fn show(
    mut state: State,
    sender: SyncSender<Message>,
    messages: &Receiver<Message>,
) -> io::Result<()> {
    let colour = env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let _restore = RestoreTerminal;
    let mut terminal = ratatui::try_init()?;
    thread::spawn(move || while sender.send(Message::Input(event::read())).is_ok() {});
    while !state.quit {
        terminal.draw(|frame| view::draw(frame, &state, colour))?;
        match messages.recv() {
            Ok(Message::Poll(Ok(sample))) => state.update(*sample),
            Ok(Message::Poll(Err(error))) => state.disconnect(error.to_string()),
            Ok(Message::Input(event)) => {
                if let Some(key) = event?.as_key_press_event() {
                    state.press(key);
                }
            }
            Ok(Message::Stop) | Err(_) => break,
        }
    }
    Ok(())
}
