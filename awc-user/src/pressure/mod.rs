//! The pressure ladder: pure functions from readings and a time to a level.

mod level;

pub(crate) use level::Level;
