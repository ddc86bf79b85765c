//! The part of the `records` fuzz target that reads a workspace's `record` and `mounted` files.
#![allow(
    clippy::unwrap_used,
    reason = "a target reports a failure by panicking"
)]

use serde_json::json;

use super::record::{MountIntent, Record};

pub(crate) fn seeds() -> [Vec<u8>; 2] {
    let record = json!({
        "version": 1, "id": "01".repeat(8), "uid": 1, "gid": 2, "created_at": 3,
        "manifest": "04", "root": "05".repeat(32),
    });
    let intent = json!({"read_only": true, "at": {"path": "/a", "inode": 1, "uid": 2}});
    let seeds = [record, intent].map(|seed| seed.to_string().into_bytes());
    Record::parse(&seeds[0]).unwrap();
    seeds
}

/// What is read from either file must mean the same after it has been written again.
pub(crate) fn run(bytes: &[u8]) {
    if let Ok(record) = Record::parse(bytes) {
        let again = Record::parse(&serde_json::to_vec(&record).unwrap()).unwrap();
        assert_eq!(again.token(), record.token());
        assert_eq!(again.snapshot(), record.snapshot());
    }
    if let Ok(intent) = serde_json::from_slice::<MountIntent>(bytes) {
        let written = serde_json::to_vec(&intent).unwrap();
        let again: MountIntent = serde_json::from_slice(&written).unwrap();
        assert_eq!(again, intent);
    }
}
