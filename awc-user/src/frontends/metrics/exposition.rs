//! Prometheus' text format, for what the `metrics` crate cannot hold: histograms counted in the
//! kernel, fractional counters, and series that must leave with their volume or tenant.

use std::fmt::{Display, Write};

use awc_protocol::usage::Histogram;

#[derive(Default)]
pub(super) struct Exposition(pub String);

/// The series of one metric. A metric without series is left out, header and all.
pub(super) struct Family<'a> {
    out: &'a mut String,
    name: &'a str,
    /// `None` once the header has been written.
    help: Option<&'a str>,
}

pub(super) type Labels<'a> = &'a [(&'a str, &'a str)];

/// A metric's name, its help, and how to get its value from a row.
pub(super) type Column<T, V> = (&'static str, &'static str, fn(&T) -> Option<V>);

/// Lists [`Column`]s, each as `name = value, help;`.
macro_rules! columns {
    ($($name:literal = $value:expr, $help:literal;)*) => { &[$(($name, $help, $value)),*] };
}
pub(super) use columns;

impl Exposition {
    /// Starts a counter if `name` ends in `_total`, and a gauge otherwise.
    pub(super) fn family<'a>(&'a mut self, name: &'a str, help: &'a str) -> Family<'a> {
        let (out, help) = (&mut self.0, Some(help));
        Family { out, name, help }
    }

    /// Writes a metric that has one series and no labels.
    pub(super) fn single(&mut self, name: &str, help: &str, value: impl Display) {
        self.family(name, help).series(&[], value);
    }

    /// Writes each column as a metric, with a series for each row in which it has a value.
    pub(super) fn table<'a, T: 'a, V: Display, const N: usize>(
        &mut self,
        columns: &[Column<T, V>],
        rows: impl Iterator<Item = ([(&'a str, &'a str); N], &'a T)> + Clone,
    ) {
        for (name, help, value) in columns {
            let mut family = self.family(name, help);
            for (labels, row) in rows.clone() {
                value(row).inspect(|value| family.series(&labels, value));
            }
        }
    }
}

impl Family<'_> {
    pub(super) fn series(&mut self, labels: Labels<'_>, value: impl Display) {
        self.line("", labels, value);
    }

    pub(super) fn histogram(&mut self, labels: Labels<'_>, histogram: &Histogram) {
        let mut below = 0;
        for (index, count) in histogram.counts.iter().enumerate() {
            below += count;
            let bound = match index + 1 == histogram.counts.len() {
                true => "+Inf".into(),
                false => ((16u64 << index) as f64 / 1e6).to_string(),
            };
            self.line("_bucket", &[labels, &[("le", &bound)]].concat(), below);
        }
        self.line("_sum", labels, histogram.sum_seconds);
        self.line("_count", labels, below);
    }

    // Writing to a string cannot fail.
    fn line(&mut self, suffix: &str, labels: Labels<'_>, value: impl Display) {
        let (out, name) = (&mut *self.out, self.name);
        if let Some(help) = self.help.take() {
            let kind = match suffix {
                "" if name.ends_with("_total") => "counter",
                "" => "gauge",
                _ => "histogram",
            };
            let _ = writeln!(out, "# HELP {name} {help}\n# TYPE {name} {kind}");
        }
        out.extend([name, suffix]);
        for (index, (label, text)) in labels.iter().enumerate() {
            out.extend([if index == 0 { "{" } else { "," }, label, "=\""]);
            for character in text.chars() {
                match character {
                    '\\' | '"' => out.extend(['\\', character]),
                    '\n' => out.push_str("\\n"),
                    _ => out.push(character),
                }
            }
            out.push('"');
        }
        let _ = writeln!(out, "{} {value}", if labels.is_empty() { "" } else { "}" });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hostile_label_stays_one_value() {
        let mut out = Exposition::default();
        out.family("m", "Help.")
            .series(&[("tenant", "a\"} 1\n\\")], 2);
        assert_eq!(out.0.lines().last(), Some(r#"m{tenant="a\"} 1\n\\"} 2"#));
    }

    #[test]
    fn histogram_buckets_are_cumulative() {
        let histogram = Histogram {
            counts: vec![1, 2, 4],
            sum_seconds: 0.5,
        };
        let mut out = Exposition::default();
        out.family("m", "Help.").histogram(&[], &histogram);
        let expected = [
            r#"m_bucket{le="0.000016"} 1"#,
            r#"m_bucket{le="0.000032"} 3"#,
            r#"m_bucket{le="+Inf"} 7"#,
            "m_sum 0.5",
            "m_count 7",
        ];
        assert_eq!(out.0.lines().skip(2).collect::<Vec<_>>(), expected);
    }
}
