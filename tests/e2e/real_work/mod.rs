//! Tests what an operator sees while real programs write to a volume.

mod host;
