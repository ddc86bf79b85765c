//! Parses the kinds of value in the config, as people type them. An ambiguous value is refused.

use std::{
    fmt,
    net::SocketAddr,
    path::{Component, Path, PathBuf},
    time::Duration,
};

use serde_json::{Value as Json, json};
use toml::de::DeValue;

use crate::{
    disks::pressure::{Source, StallSource},
    tenant::TenantId,
};

pub(super) trait Value: Sized {
    /// The error says what is wrong and what to write. The caller adds the key and the line.
    fn read(value: &DeValue<'_>) -> Result<Self, String>;

    /// Sizes show as bytes and durations as seconds.
    fn show(&self) -> Json;
}

fn text<'a>(value: &'a DeValue<'_>, example: &str) -> Result<&'a str, String> {
    let found = value.type_str();
    (value.as_str())
        .ok_or_else(|| format!("expected text in quotes, such as \"{example}\", not this {found}"))
}

macro_rules! whole_numbers {
    ($($number:ty),*) => {$(
        impl Value for $number {
            fn read(value: &DeValue<'_>) -> Result<Self, String> {
                let integer = (value.as_integer())
                    .ok_or_else(|| format!("expected a whole number, not this {}", value.type_str()))?;
                Self::from_str_radix(integer.as_str(), integer.radix())
                    .map_err(|_| format!("{integer} is out of range; use 0 to {}", Self::MAX))
            }

            fn show(&self) -> Json {
                json!(self)
            }
        }
    )*};
}

whole_numbers!(u32, u64, usize);

impl Value for bool {
    fn read(value: &DeValue<'_>) -> Result<Self, String> {
        (value.as_bool())
            .ok_or_else(|| format!("expected true or false, not this {}", value.type_str()))
    }

    fn show(&self) -> Json {
        json!(self)
    }
}

impl Value for String {
    fn read(value: &DeValue<'_>) -> Result<Self, String> {
        text(value, "name").map(Into::into)
    }

    fn show(&self) -> Json {
        json!(self)
    }
}

impl<T: Value> Value for Vec<T> {
    fn read(value: &DeValue<'_>) -> Result<Self, String> {
        let items = (value.as_array()).ok_or("expected a list; put [ and ] around it")?;
        items.iter().map(|item| T::read(item.get_ref())).collect()
    }

    fn show(&self) -> Json {
        self.iter().map(Value::show).collect()
    }
}

/// A size in bytes. `GB` is decimal; `GiB` and a bare `G` are binary, as in `df -h`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd)]
pub(super) struct Size(pub u64);

impl fmt::Debug for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.0)
    }
}

impl Value for Size {
    fn read(value: &DeValue<'_>) -> Result<Self, String> {
        match value {
            DeValue::Integer(_) => u64::read(value).map(Self),
            _ => parse_size(text(value, "50GiB")?).map(Self),
        }
    }

    fn show(&self) -> Json {
        json!(self.0)
    }
}

fn parse_size(typed: &str) -> Result<u64, String> {
    if typed.contains(',') {
        let problem = format!("the comma in {typed:?} could mark decimals or thousands");
        return Err(problem + r#"; write "1.5G" or "1500M""#);
    }
    let fix = r#"write a number and a unit, such as "50GiB" or "1.5 TB""#;
    let malformed = || format!("{typed:?} is not a size; {fix}");
    let lower = typed.trim().to_ascii_lowercase();
    let number = lower.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let scale: u128 = match &lower.as_bytes()[number.len()..] {
        [] | b"b" => 1,
        [prefix, rest @ ..] => {
            let found = (1..).zip(b"kmgtpe").find(|&(_, known)| known == prefix);
            let (power, _) = found.ok_or_else(malformed)?;
            match rest {
                b"b" => 1000u128.pow(power),
                [] | b"i" | b"ib" => 1024u128.pow(power),
                _ => return Err(malformed()),
            }
        }
    };
    let (whole, fraction) = (number.trim_end().split_once('.')).unwrap_or((number.trim_end(), ""));
    let digits = format!("{whole}{fraction}").replace('_', "");
    let is_number = !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit());
    if !is_number || fraction.contains('_') || (scale == 1 && !fraction.is_empty()) {
        return Err(malformed());
    }
    let bytes = || {
        let scaled = digits.parse::<u128>().ok()?.checked_mul(scale)?;
        u64::try_from(scaled / 10u128.checked_pow(fraction.len().try_into().ok()?)?).ok()
    };
    bytes().ok_or_else(|| format!("{typed:?} is too large; use a size below 16 EiB"))
}

impl Value for Duration {
    fn read(value: &DeValue<'_>) -> Result<Self, String> {
        if let DeValue::Integer(number) = value {
            let fix = format!("write \"{number}s\" or \"{number}ms\"");
            return Err(format!("{number} needs a unit; {fix}"));
        }
        let typed = text(value, "5s")?;
        humantime::parse_duration(&typed.trim().to_lowercase()).map_err(|_| {
            format!("{typed:?} is not a duration; write one such as \"5s\" or \"100ms\"")
        })
    }

    fn show(&self) -> Json {
        json!(self.as_secs_f64())
    }
}

/// A path must be absolute, so that it does not depend on where the daemon was started.
impl Value for PathBuf {
    fn read(value: &DeValue<'_>) -> Result<Self, String> {
        let path = Path::new(text(value, "/var/lib/awc")?);
        let fix = "write the whole path, starting with /";
        match path.is_absolute() {
            true => Ok(path.components().collect()),
            false => Err(format!("{path:?} is relative; {fix}")),
        }
    }

    fn show(&self) -> Json {
        json!(self.to_string_lossy())
    }
}

/// A path within the cgroup v2 mount.
pub(super) struct CgroupPath(pub PathBuf);

impl Value for CgroupPath {
    fn read(value: &DeValue<'_>) -> Result<Self, String> {
        let path = Path::new(text(value, "system.slice/runner.service")?);
        let goes_up = path.components().any(|part| part == Component::ParentDir);
        if goes_up || path.starts_with("/sys/fs/cgroup") {
            let form = "as /proc/PID/cgroup shows it, without the mount point or `..`";
            return Err(format!("write {path:?} {form}"));
        }
        let is_name = |part: &Component<'_>| matches!(part, Component::Normal(_));
        Ok(Self(path.components().filter(is_name).collect()))
    }

    fn show(&self) -> Json {
        self.0.show()
    }
}

impl Value for SocketAddr {
    fn read(value: &DeValue<'_>) -> Result<Self, String> {
        let typed = text(value, "127.0.0.1:9478")?;
        (typed.trim().parse()).map_err(|_| {
            format!("{typed:?} is not an IP address and port, such as \"127.0.0.1:9478\"")
        })
    }

    fn show(&self) -> Json {
        json!(self)
    }
}

impl Value for TenantId {
    fn read(value: &DeValue<'_>) -> Result<Self, String> {
        let typed = text(value, "build")?;
        typed.parse().map_err(|error| format!("{error}"))
    }

    fn show(&self) -> Json {
        json!(self.as_str())
    }
}

impl Value for StallSource {
    fn read(value: &DeValue<'_>) -> Result<Self, String> {
        let typed = text(value, "auto")?;
        let [ebpf, psi] = [Source::Ebpf, Source::Psi].map(Self::Only);
        let is_meant = |source: &Self| source.show() == typed.trim().to_lowercase();
        let found = [Self::Auto, ebpf, psi].into_iter().find(is_meant);
        found.ok_or_else(|| format!("{typed:?} is not one of \"auto\", \"ebpf\" and \"psi\""))
    }

    fn show(&self) -> Json {
        match self {
            Self::Auto => json!("auto"),
            Self::Only(source) => json!(source.label()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_ignore_case_and_spacing() {
        for (typed, bytes) in [
            ("50GiB", 50 << 30),
            (" 50 gib ", 50 << 30),
            ("50\u{a0}G", 50 << 30),
            ("50Gi", 50 << 30),
            ("50 GB", 50_000_000_000),
            ("50gb", 50_000_000_000),
            ("1.5t", 3 << 39),
            (".5K", 512),
            ("1_000", 1000),
            ("0 B", 0),
        ] {
            assert_eq!(parse_size(typed), Ok(bytes), "{typed}");
        }
    }

    #[test]
    fn a_doubtful_size_is_refused_with_its_cause() {
        for (typed, cause) in [
            ("1,5G", "comma"),
            ("16EiB", "too large"),
            ("1.500", "not a size"),
            ("-1G", "not a size"),
            ("5%", "not a size"),
            ("1 000", "not a size"),
            ("1e9", "not a size"),
            ("5 gigs", "not a size"),
            ("G", "not a size"),
            ("", "not a size"),
        ] {
            assert!(parse_size(typed).unwrap_err().contains(cause), "{typed}");
        }
    }
}
