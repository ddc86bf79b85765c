//! Tests that saved work stays readable through reboots, power cuts and damage to the store.

mod edited_files;
mod host;
mod no_daemon;
mod power_cuts;
