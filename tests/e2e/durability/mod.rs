//! Saved work stays readable through reboots, power cuts and a damaged store.

mod edited_files;
mod no_daemon;
