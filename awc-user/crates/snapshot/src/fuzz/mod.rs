//! The fuzz targets for tars and for the formats of a snapshot. See [`crate::fuzz`].
#![allow(
    clippy::unwrap_used,
    reason = "a target reports a failure by panicking"
)]

mod formats;
mod sample_tars;
mod tar_import;

pub use formats::SnapshotFormats;
pub use sample_tars::sample_tar;
pub use tar_import::TarImport;
