//! Tests the daemon's own database on volumes that are full or hung, and under other programs'
//! locks.

mod host {
    mod database;
    mod volumes;
    mod ways_out;
}
