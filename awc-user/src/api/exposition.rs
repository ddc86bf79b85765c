//! Prometheus' text format, for what the `metrics` crate cannot hold: histograms counted in the
//! kernel, fractional counters, and series that must leave with their volume or tenant.

use std::fmt::{Display, Write};

use super::model::Histogram;

#[derive(Default)]
pub(super) struct Exposition(pub String);

/// The series of one metric. Its header is written with the first of them.
pub(super) struct Family<'a> {
    out: &'a mut String,
    name: &'a str,
    header: Option<(&'a str, &'a str)>,
}

pub(super) type Labels<'a> = &'a [(&'a str, &'a str)];

impl Exposition {
    pub(super) fn family<'a>(
        &'a mut self,
        name: &'a str,
        kind: &'a str,
        help: &'a str,
    ) -> Family<'a> {
        Family {
            out: &mut self.0,
            name,
            header: Some((kind, help)),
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
        if let Some((kind, help)) = self.header.take() {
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
        out.family("m", "gauge", "Help.")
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
        out.family("m", "histogram", "Help.")
            .histogram(&[], &histogram);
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
