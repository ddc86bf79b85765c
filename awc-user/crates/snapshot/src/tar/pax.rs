//! Pax extended headers: `<length> <key>=<value>\n`, where the value may hold any byte.

use std::str::FromStr;

use percent_encoding::percent_decode;

use crate::{Timestamp, draft::Xattrs};

const NANOS: u32 = 1_000_000_000;
const XATTR: &[u8] = b"SCHILY.xattr.";
pub(super) const SOCKET: &[u8] = b"AWC.socket";

#[derive(Default)]
pub(super) struct Pax {
    pub path: Option<Vec<u8>>,
    pub link: Option<Vec<u8>>,
    pub size: Option<u64>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub mtime: Option<Timestamp>,
    pub xattrs: Xattrs,
    pub text_acl: bool,
    pub socket: bool,
    pub sparse_path: Option<Vec<u8>>,
    pub sparse_size: Option<u64>,
    /// The version of the sparse format. In version 1, the map is at the start of the data.
    pub sparse_major: u64,
    /// Offsets and lengths, alternating.
    pub sparse_map: Vec<u64>,
}

impl Pax {
    pub(super) fn parse(mut bytes: &[u8]) -> Option<Self> {
        let mut pax = Self::default();
        while bytes.first().is_some_and(|&byte| byte != 0) {
            let (digits, _) = split(bytes, b' ')?;
            let (record, rest) = bytes.split_at_checked(decimal(digits)?)?;
            let (key, value) = split(record.get(digits.len() + 1..)?.strip_suffix(b"\n")?, b'=')?;
            pax.set(key, value)?;
            bytes = rest;
        }
        // Only padding may follow the records. Anything else may be an entry under a wrong size.
        bytes.iter().all(|&byte| byte == 0).then_some(pax)
    }

    fn set(&mut self, key: &[u8], value: &[u8]) -> Option<()> {
        if let Some(name) = key.strip_prefix(XATTR) {
            self.xattrs.insert(unescape(name), value.to_vec());
            return Some(());
        }
        match key {
            _ if value.is_empty() => {}
            b"path" => self.path = Some(value.to_vec()),
            b"linkpath" => self.link = Some(value.to_vec()),
            b"size" => self.size = Some(decimal(value)?),
            b"uid" => self.uid = Some(decimal(value)?),
            b"gid" => self.gid = Some(decimal(value)?),
            b"mtime" => self.mtime = Some(parse_time(value)?),
            b"SCHILY.acl.access" | b"SCHILY.acl.default" => self.text_acl = true,
            b"RHT.security.selinux" => {
                let label = self.xattrs.entry(b"security.selinux".to_vec());
                label.or_insert_with(|| value.to_vec());
            }
            SOCKET => self.socket = true,
            b"GNU.sparse.name" => self.sparse_path = Some(value.to_vec()),
            b"GNU.sparse.size" | b"GNU.sparse.realsize" => self.sparse_size = Some(decimal(value)?),
            b"GNU.sparse.major" => self.sparse_major = decimal(value)?,
            b"GNU.sparse.offset" | b"GNU.sparse.numbytes" | b"GNU.sparse.map" => {
                for number in value.split(|&byte| byte == b',') {
                    self.sparse_map.push(decimal(number)?);
                }
            }
            _ => {}
        }
        Some(())
    }
}

fn split(bytes: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    let at = bytes.iter().position(|&byte| byte == separator)?;
    Some((&bytes[..at], &bytes[at + 1..]))
}

pub(super) fn decimal<T: FromStr>(digits: &[u8]) -> Option<T> {
    str::from_utf8(digits).ok()?.parse().ok()
}

/// GNU tar escapes `%` and `=` in an xattr's name, and nothing else.
fn unescape(mut name: &[u8]) -> Vec<u8> {
    let mut plain = Vec::new();
    while !name.is_empty() {
        let escaped = name.starts_with(b"%25") || name.starts_with(b"%3D");
        let (unit, rest) = name.split_at(if escaped { 3 } else { 1 });
        plain.extend(percent_decode(unit));
        name = rest;
    }
    plain
}

pub(super) fn xattr_key(name: &[u8]) -> Vec<u8> {
    let mut key = XATTR.to_vec();
    for &byte in name {
        match byte {
            b'%' => key.extend(b"%25"),
            b'=' => key.extend(b"%3D"),
            _ => key.push(byte),
        }
    }
    key
}

fn parse_time(text: &[u8]) -> Option<Timestamp> {
    let (whole, fraction) = split(text, b'.').unwrap_or((text, b""));
    let seconds: i64 = decimal(whole)?;
    if !fraction.iter().all(u8::is_ascii_digit) {
        return None;
    }
    let digits = fraction.iter().chain(b"000000000").take(9);
    let nanos = digits.fold(0, |nanos, digit| nanos * 10 + u32::from(digit - b'0'));
    Some(match whole.starts_with(b"-") && nanos > 0 {
        true => Timestamp {
            seconds: seconds.checked_sub(1)?,
            nanos: NANOS - nanos,
        },
        false => Timestamp { seconds, nanos },
    })
}

pub(super) fn format_time(Timestamp { seconds, nanos }: Timestamp) -> String {
    match seconds < 0 && nanos > 0 {
        true => format!("-{}.{:09}", -(seconds + 1), NANOS - nanos),
        false => format!("{seconds}.{nanos:09}"),
    }
}

pub(crate) fn push_record(header: &mut Vec<u8>, key: &[u8], value: impl AsRef<[u8]>) {
    let value = value.as_ref();
    let rest = key.len() + value.len() + b" =\n".len();
    // The length counts its own digits.
    let digits = |number: usize| number.ilog10() as usize + 1;
    header.extend((rest + digits(rest + digits(rest))).to_string().bytes());
    for part in [b" ", key, b"=", value, b"\n"] {
        header.extend_from_slice(part);
    }
}
