//! Prints each comparison, and draws all of them as the chart in `docs/performance.svg`.

use std::fmt::Write;

use crate::ratio::{Spread, ratio_row};

const LEFT: f64 = 430.0;
/// The width in pixels of one doubling of the ratio. The axis is logarithmic, from 1/16 to 8.
const DOUBLING: f64 = 56.0;
const LINE: usize = 24;

#[derive(Default)]
pub(crate) struct Chart(Vec<(String, Spread, f64)>);

fn x(ratio: f64) -> f64 {
    LEFT + DOUBLING * (ratio.log2().clamp(-4.0, 3.0) + 4.0)
}

impl Chart {
    pub(crate) fn add(&mut self, what: &str, pairs: &[(f64, f64)], peer: &str, most: f64) {
        let spread = ratio_row(what, pairs, peer, most);
        self.0.push((format!("{what} / {peer}"), spread, most));
    }

    pub(crate) fn svg(&self) -> Result<String, std::fmt::Error> {
        let (bottom, even) = (LINE * (self.0.len() + 2), x(1.0));
        let mut svg = format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 890 {}" font-family="sans-serif" font-size="13">
<rect width="100%" height="100%" fill="white"/>
<text x="12" y="22" font-weight="bold">AWC's time as a share of the peer's. Left is faster. Line: least to greatest. Diamond: target. Orange: missed.</text>
"#,
            bottom + LINE
        );
        for ratio in [0.125, 0.25, 0.5, 1.0, 2.0, 4.0] {
            let (x, y) = (x(ratio), bottom + 14);
            writeln!(svg, r#"<path d="M{x} 36V{bottom}" stroke="lightgray"/>"#)?;
            writeln!(
                svg,
                r#"<text x="{x}" y="{y}" text-anchor="middle">{ratio}x</text>"#
            )?;
        }
        for (number, (what, spread, most)) in self.0.iter().enumerate() {
            let (y, ratio) = (LINE * (number + 2) + 4, spread[1]);
            let ([least, median, greatest], target) = (spread.map(x), x(*most));
            let colour = if ratio <= *most {
                "steelblue"
            } else {
                "darkorange"
            };
            let base = y + 4;
            writeln!(
                svg,
                r#"<text x="12" y="{base}">{what}</text><text x="878" y="{base}" text-anchor="end">{ratio:.2}x</text>
<path d="M{even} {y}H{median:.1}" stroke="{colour}" stroke-width="14"/>
<path d="M{least:.1} {y}H{greatest:.1}" stroke="black"/>
<path d="M{target:.1} {y}m-4 0l4-5 4 5-4 5z" fill="white" stroke="black"/>"#
            )?;
        }
        Ok(svg + "</svg>\n")
    }
}
