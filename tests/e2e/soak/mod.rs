//! Random operations and faults on real daemons, checked against a reference model.
