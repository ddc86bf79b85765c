//! Tests how free space and free inodes move a volume's level. Every daemon here ignores I/O
//! stalls.

mod levels;
mod readings;
