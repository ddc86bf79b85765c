//! The system call filter of `awc run`. A freeze cannot interrupt a call, and one call can take
//! gigabytes, so a large write, copy or `fallocate` waits for a verdict from the filter's listener.
//! Other calls that preallocate space, or that move a file out of its quota project, fail as
//! unsupported.

mod abi;
mod filter;
mod listener;

pub use self::{
    filter::{UNCHECKED_WRITE_BYTES, confine},
    listener::{Call, Listener, Offset, Operation},
};
