//! Builds, runs, tests and benchmarks AWC.

fn main() {}
