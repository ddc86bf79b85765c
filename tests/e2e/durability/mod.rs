//! Saved work stays readable through reboots, power cuts and a damaged store.
