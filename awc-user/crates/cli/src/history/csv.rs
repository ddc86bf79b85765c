//! CSV in which a tenant's text stays text, for a spreadsheet and for a terminal.

use awc_text::Visible;

/// Formats one line. Control characters become escapes, and a cell that a spreadsheet would take
/// for a formula gets a `'` in front.
pub(super) fn row(cells: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let cell = |text: &str| {
        let mut text = Visible(text).to_string();
        if text.trim_start().starts_with(['=', '+', '-', '@']) {
            text.insert(0, '\'');
        }
        // Where a comma marks decimals, a spreadsheet splits at semicolons.
        match text.contains([',', ';', '"']) {
            true => format!("\"{}\"", text.replace('"', "\"\"")),
            false => text,
        }
    };
    let cells: Vec<_> = cells.into_iter().map(|text| cell(text.as_ref())).collect();
    cells.join(",")
}

/// A cell that is empty if the value is not known.
pub(super) fn optional(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    #[test]
    fn formulas_separators_and_controls_stay_text() {
        assert_eq!(
            super::row(["=1+1", " @a", "a,\"b\"", "\t=x\r\n\x1b", "a;=b", "a-b"]),
            r#"'=1+1,' @a,"a,""b""",\t=x\r\n\u{1b},"a;=b",a-b"#
        );
    }
}
