//! Saved work stays readable through reboots, power cuts and a damaged store.

mod edited_files;
mod host;
mod no_daemon;
mod power_cuts;
