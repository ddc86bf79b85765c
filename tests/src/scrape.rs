//! Fetches and parses Prometheus's text format. A line that does not parse fails the test.

use crate::test_timeout;
use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

/// One series and its value.
#[derive(Debug, PartialEq)]
pub struct Sample {
    /// The metric's name, with any `_bucket`, `_sum` or `_count`.
    pub name: String,
    /// The series' labels, unescaped.
    pub labels: BTreeMap<String, String>,
    /// The series' value.
    pub value: f64,
}

/// One reading of the metrics endpoint.
pub struct Scrape {
    /// The body as served.
    pub text: String,
    /// Every series in the body.
    pub samples: Vec<Sample>,
}

impl Scrape {
    pub(crate) fn fetch(address: SocketAddr) -> Self {
        assert!(address.ip().is_loopback(), "the daemon bound {address}");
        let mut stream = TcpStream::connect(address).unwrap();
        stream.set_read_timeout(Some(test_timeout())).unwrap();
        // HTTP/1.0 rules out a chunked reply.
        stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
        let mut reply = String::new();
        stream.read_to_string(&mut reply).unwrap();
        let (head, body) = reply.split_once("\r\n\r\n").expect("an HTTP reply");
        assert_eq!(head.split(' ').nth(1), Some("200"), "{reply}");
        Self::parse(body)
    }

    fn parse(text: &str) -> Self {
        let samples = text
            .lines()
            .filter(|line| !line.is_empty() && !line.starts_with('#'))
            .map(|line| parse_sample(line).unwrap_or_else(|| panic!("not a sample: {line:?}")))
            .collect();
        let text = text.to_owned();
        Self { text, samples }
    }

    /// The series of `name` that carry all of `labels`.
    pub fn select(&self, name: &str, labels: &[(&str, &str)]) -> Vec<&Sample> {
        let has_labels = |sample: &&Sample| {
            (labels.iter()).all(|&(key, value)| sample.labels.get(key).is_some_and(|v| v == value))
        };
        let named = self.samples.iter().filter(|sample| sample.name == name);
        named.filter(has_labels).collect()
    }

    /// The total of the selected series: zero if there are none.
    pub fn sum(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        self.select(name, labels)
            .iter()
            .map(|sample| sample.value)
            .sum()
    }

    /// The value of the selected series, if there is one. Several fail the test.
    #[track_caller]
    pub fn value(&self, name: &str, labels: &[(&str, &str)]) -> Option<f64> {
        let selected = self.select(name, labels);
        assert!(selected.len() <= 1, "several series match: {selected:?}");
        selected.first().map(|sample| sample.value)
    }
}

fn parse_sample(line: &str) -> Option<Sample> {
    let (series, value) = line.rsplit_once(' ')?;
    let (name, mut rest) = series.split_once('{').unwrap_or((series, "}"));
    let mut labels = BTreeMap::new();
    while rest != "}" {
        let (key, quoted) = rest.split_once("=\"")?;
        let mut characters = quoted.chars();
        let mut text = String::new();
        loop {
            text.push(match characters.next()? {
                '"' => break,
                '\\' => match characters.next()? {
                    'n' => '\n',
                    escaped @ ('\\' | '"') => escaped,
                    _ => return None,
                },
                plain => plain,
            });
        }
        labels.insert(key.to_owned(), text);
        rest = characters.as_str().trim_start_matches(',');
    }
    Some(Sample {
        name: name.to_owned(),
        labels,
        value: value.parse().ok()?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn series_are_selected_by_unescaped_labels() {
        let scrape = Scrape::parse(
            r#"# TYPE bytes counter
bytes{tenant="a \"b\",\\\n}",volume="/"} 1.5
bytes{tenant="c",volume="/"} 2
up 1
"#,
        );
        assert_eq!(
            scrape.value("bytes", &[("tenant", "a \"b\",\\\n}")]),
            Some(1.5)
        );
        assert_eq!(scrape.value("bytes", &[("tenant", "d")]), None);
        assert_eq!(scrape.sum("bytes", &[("volume", "/")]), 3.5);
        assert_eq!(scrape.value("up", &[]), Some(1.0));
        assert_eq!(parse_sample(r#"bytes{tenant="a} 1"#), None);
    }
}
