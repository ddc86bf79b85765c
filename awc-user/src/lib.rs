//! The `awcd` daemon and its client, `awc`.
