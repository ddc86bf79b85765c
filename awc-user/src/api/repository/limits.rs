//! What is in use of the repository's limits.

use crate::{
    api::Host,
    quota::{Limit, limits::*},
};

pub(in crate::api) fn usage(host: &Host) -> [(&'static Limit, u64); 7] {
    let status = host.repository.status();
    [
        (CACHE_BYTES, status.cache.allocated_bytes()),
        (FETCHES, status.fetch.in_flight),
        (FETCH_BYTES, status.fetch.bytes_in_flight),
        (READ_AHEAD, status.read_ahead_bytes),
        (QUEUED_MISSES, status.fetch.queued),
        (UPLOADS, status.uploads),
        (DOWNLOADS, status.downloads),
    ]
}
