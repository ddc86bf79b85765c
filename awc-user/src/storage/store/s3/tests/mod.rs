//! The S3 client's settings, and its handling of servers that are slow, full or refuse requests.

mod answers;
mod settings;
