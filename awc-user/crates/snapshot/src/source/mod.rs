//! The client's half of an import: turns what the user named into a plain tar stream.
//!
//! This code runs with the user's rights. `progress` gets the size of each read from the source.

mod directory;

use std::io::{self, BufRead, BufReader, Read, Write};

pub use directory::stream_directory;
use flate2::read::MultiGzDecoder;

use super::Error;

const BUFFER_BYTES: usize = 128 << 10;

/// Passes a tar on, decompressed if it starts as gzip or zstd does.
pub fn stream_tar(
    input: impl Read,
    mut out: impl Write,
    progress: impl FnMut(u64),
) -> Result<(), Error> {
    let failed = |cause: io::Error| match cause.kind() {
        io::ErrorKind::UnexpectedEof => Error::input("the tar, which is truncated", cause),
        _ => Error::input("the tar", cause),
    };
    let mut input = Counted { input, progress };
    let mut magic = Vec::new();
    let mut start = (&mut input).take(6);
    start.read_to_end(&mut magic).map_err(failed)?;
    let whole = magic.as_slice().chain(input);
    let plain: Box<dyn Read> = match magic[..] {
        [0x1f, 0x8b, ..] => Box::new(MultiGzDecoder::new(whole)),
        // The second is a skippable frame, which pzstd writes first.
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            Box::new(zstd::Decoder::new(whole).map_err(failed)?)
        }
        [0xfd, b'7', b'z', b'X', b'Z', 0] => {
            let cause = "it is compressed with xz; pipe it through `xz -dc`";
            return Err(failed(io::Error::other(cause)));
        }
        _ => Box::new(whole),
    };
    let mut plain = BufReader::with_capacity(BUFFER_BYTES, plain);
    loop {
        let bytes = plain.fill_buf().map_err(failed)?;
        if bytes.is_empty() {
            return out.flush().map_err(Error::Output);
        }
        out.write_all(bytes).map_err(Error::Output)?;
        let count = bytes.len();
        plain.consume(count);
    }
}

struct Counted<R, F> {
    input: R,
    progress: F,
}

impl<R: Read, F: FnMut(u64)> Read for Counted<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.input
            .read(buffer)
            .inspect(|&count| (self.progress)(count as u64))
    }
}
