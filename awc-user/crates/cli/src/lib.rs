//! The `awc` client. Text from the daemon reaches a terminal only through
//! [`Visible`](awc_text::Visible), because tenants choose parts of it.

#![forbid(unsafe_code)]

mod args;
mod checkpoints;
mod client;
mod doctor;
mod error;
#[cfg(test)]
mod fixtures;
mod generate;
mod history;
mod layout;
mod leases;
mod limits;
mod ls;
mod output;
mod phrases;
mod run;
mod snapshots;
mod state;
mod status;
mod tenant;
mod tenants;
mod top;
mod workspaces;

use std::process::ExitCode;

use clap::Parser;
use serde::de::DeserializeOwned;

use args::{Args, Command, StateCommand};
use awc_protocol::status::Compact;
use client::{Client, Document};
use error::Error;

/// Runs `awc` with the arguments of this process. `awcd` describes the daemon's command line, for
/// `awc generate`.
pub fn main(awcd: fn() -> clap::Command) -> ExitCode {
    match Args::try_parse() {
        Ok(args) => run(&args, awcd).unwrap_or_else(|error| error.report(args.json)),
        Err(usage) if usage.use_stderr() && args::mention_json() => Error::from(usage).report(true),
        Err(usage) => usage.exit(),
    }
}

fn run(args: &Args, awcd: fn() -> clap::Command) -> Result<ExitCode, Error> {
    let client = Client::new(args.socket.clone(), args.tenant.clone())?;
    match args.command {
        Command::Status => show(&client.get(client::STATUS)?, args.json, status::render),
        Command::Tenants(ref period) => history::usage::run(&client, period, args.json),
        Command::Tenant(ref command) => tenant::run(command, client, args),
        Command::History(ref command) => history::run(command, client, args),
        Command::Top if args.json => Err(Error::Usage(
            "`awc top` has no JSON form. Use `awc tenants --json`.".to_owned(),
        )),
        Command::Top => top::run(client),
        Command::Snapshots(ref command) => snapshots::run(command, client, args),
        Command::Leases(ref command) => leases::run(command, client, args),
        Command::Checkpoints(ref command) => checkpoints::run(command, client, args),
        Command::Doctor => doctor::run(&client, args.json),
        Command::Generate { ref directory } => generate::run(directory, awcd()),
        Command::Limits => show(&client.get(client::LIMITS)?, args.json, limits::render),
        Command::Mount(ref mount) => workspaces::mount(&client, args, mount),
        Command::Run(ref command) => run::run(&client, args, command),
        Command::Unmount { ref workspace } => workspaces::unmount(&client, args, workspace),
        Command::Rm {
            ref workspace,
            discard,
        } => workspaces::remove(&client, args, workspace, discard),
        Command::Ls(ref which) => ls::run(&client, args, which),
        Command::State(StateCommand::Compact { checkpoint_only }) => {
            let key = args.idempotency_key.as_deref();
            let done = client.post(client::COMPACT, key, &Compact { checkpoint_only })?;
            show(&done, args.json, state::compacted)
        }
    }
}

/// Prints one of the daemon's documents, as it came or for people.
fn show<T: DeserializeOwned>(
    document: &Document,
    json: bool,
    render: fn(&T) -> Vec<String>,
) -> Result<ExitCode, Error> {
    if json {
        output::json(document.text())?;
    } else {
        output::lines(&render(&document.parse()?))?;
    }
    Ok(ExitCode::SUCCESS)
}
