//! Why a lease could not be taken or used.

use std::time::Duration;

use awc_text::Visible;

use crate::storage::store::Name;

#[derive(Debug, thiserror::Error)]
pub(crate) enum LeaseError {
    #[error("there is no workspace {0}; `awc ls` and `awc lease show` list them")]
    Unknown(Name),
    #[error(
        "a workspace named {0} exists in the store; choose another name, resume it with `awc mount --name {0}`, or end it with `awc rm {0}`"
    )]
    Exists(Name),
    #[error(
        "{name} is in use on {}, whose lease ends in {} s unless it is renewed; unmount it there, or run `awc lease revoke {name}`",
        Visible(.host), .left.as_secs() + 1
    )]
    Held {
        name: Name,
        host: String,
        left: Duration,
    },
    #[error(
        "another host has moved the head of {0}, and what is here is kept; save it under a new name with `awc checkpoint {0} --save-as NAME`, or delete it with `awc rm {0} --discard`, then mount it again"
    )]
    Moved(Name),
    #[error(
        "this host cannot publish {name}: the lease {now}; its files here are kept, and `awc checkpoint {name} --save-as NAME` saves them under a new name"
    )]
    Lost { name: Name, now: String },
    #[error(
        "{name} was not made in the store at {}: store.url has changed, or the store is not mounted or has been emptied; the workspace's files here are kept; bring back its store and restart awcd, or save the changes with `awc export {name} --changes -o FILE`",
        Visible(.location)
    )]
    OtherStore { name: Name, location: String },
    #[error("the idempotency key was used for another checkpoint of {0}; use a new key")]
    KeyReused(Name),
    #[error(
        "the store ignores `If-None-Match`, so two hosts could both publish one workspace; it gets no leases, and only read-only mounts work; use a server that has conditional writes"
    )]
    Unconditional,
}
