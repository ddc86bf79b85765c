//! Pressure stall information for I/O, which covers the whole host.

use std::{fs, io, time::Duration};

const PATH: &str = "/proc/pressure/io";

/// Time during which some, or all, runnable tasks waited for I/O.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stalled {
    pub some: Duration,
    pub full: Duration,
}

/// The totals since boot.
pub fn read() -> io::Result<Stalled> {
    fs::read_to_string(PATH)
        .and_then(|text| parse(&text).ok_or_else(|| io::ErrorKind::InvalidData.into()))
        .map_err(|error| io::Error::new(error.kind(), format!("{PATH}: {error}")))
}

fn parse(text: &str) -> Option<Stalled> {
    let total = |kind| {
        let line = text.lines().find(|line| line.starts_with(kind))?;
        let micros = line.rsplit_once("total=")?.1.parse().ok()?;
        Some(Duration::from_micros(micros))
    };
    Some(Stalled {
        some: total("some")?,
        full: total("full")?,
    })
}
