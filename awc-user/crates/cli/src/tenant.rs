//! `awc tenant`.

use std::process::ExitCode;

use clap::Subcommand;
use clap::builder::NonEmptyStringValueParser;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::args::Args;
use super::client::{CONTAINMENT, Client};
use super::error::Error;
use super::history::offboard;
use super::layout::{Align, paragraph, table};
use super::show;
use awc_protocol::containment::{Contained, Overview};
use awc_text::Bytes;

#[derive(Debug, Subcommand)]
pub(super) enum Command {
    /// Show what tenants' workspaces hold against their limits, and who is frozen and why
    Show,
    /// Freeze a tenant until it is thawed by hand (root only)
    Freeze {
        #[arg(value_parser = NonEmptyStringValueParser::new())]
        name: String,
    },
    /// Thaw a tenant, whatever froze it (root only)
    Thaw {
        #[arg(value_parser = NonEmptyStringValueParser::new())]
        name: String,
    },
    /// Delete a tenant's workspaces, snapshots, cache and history, and say what stays (root only)
    Offboard(offboard::OffboardArgs),
}

pub(super) fn run(command: &Command, client: Client, args: &Args) -> Result<ExitCode, Error> {
    let post = |name, verb| {
        let name = utf8_percent_encode(name, NON_ALPHANUMERIC);
        client.post(
            &format!("/v1/tenants/{name}/{verb}"),
            args.idempotency_key.as_deref(),
            &(),
        )
    };
    let state = |tenant: &Contained| {
        let state = tenant.message.as_deref().unwrap_or("thawed");
        paragraph("", &format!("{} is {state}", tenant.name))
    };
    match command {
        Command::Show => show(&client.get(CONTAINMENT)?, args.json, overview),
        Command::Freeze { name } => show(&post(name, "freeze")?, args.json, state),
        Command::Thaw { name } => show(&post(name, "thaw")?, args.json, state),
        Command::Offboard(which) => offboard::run(client, args, which),
    }
}

fn overview(overview: &Overview) -> Vec<String> {
    if overview.tenants.is_empty() {
        return paragraph(
            "",
            "No tenant has a workspace, or an entry with `freeze = true`.",
        );
    }
    let bytes = |bytes: Option<u64>| bytes.map_or("-".into(), |bytes| Bytes(bytes).to_string());
    let count = |count: Option<u64>| count.map_or("-".into(), |count| count.to_string());
    let rows = overview.tenants.iter().map(|tenant| {
        [
            tenant.name.clone(),
            bytes(tenant.upper_bytes),
            bytes(tenant.max_upper_bytes),
            count(tenant.upper_inodes),
            count(tenant.max_upper_inodes),
            if tenant.frozen {
                "frozen"
            } else {
                "free to run"
            }
            .into(),
        ]
    });
    let columns = [
        ("TENANT", Align::Left),
        ("UPPERS", Align::Right),
        ("LIMIT", Align::Right),
        ("INODES", Align::Right),
        ("LIMIT", Align::Right),
        ("STATE", Align::Left),
    ];
    [table(columns, rows), holds(overview)].concat()
}

/// A paragraph for each tenant that is frozen, or would be.
pub(super) fn holds(overview: &Overview) -> Vec<String> {
    let told = |tenant: &Contained| Some(format!("{}: {}", tenant.name, tenant.message.as_ref()?));
    let told = overview.tenants.iter().filter_map(told);
    told.flat_map(|text| paragraph("  - ", &text)).collect()
}
