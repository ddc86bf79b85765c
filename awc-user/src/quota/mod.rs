//! Limits: the list of them, the refusal that each gives, and the counters that enforce them.

mod bounded_counter;
pub(crate) mod limits;
mod refusal;
mod token_bucket;

pub(crate) use self::{
    bounded_counter::{BoundedCounter, CounterGuard},
    limits::{Limit, Unit},
    refusal::{Class, Refusal, describe_metrics},
    token_bucket::{Buckets, Rate},
};
