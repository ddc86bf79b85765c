//! Limits: the list of them, the refusal that each gives, and the counters that enforce them.

mod bucket;
mod ceiling;
pub(crate) mod limits;
mod refusal;

pub(crate) use self::{
    bucket::{Buckets, Rate},
    ceiling::{Ceiling, Held},
    limits::{Limit, Unit},
    refusal::{Class, Refusal, describe_metrics},
};
