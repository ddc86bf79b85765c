//! The example config, as people save it and type in it.

use super::{check_config, settings};
use crate::manual::pages::read;
use awc_tests::Sandbox;

/// With the `#` taken from each of its settings.
fn example() -> String {
    let uncomment = |line: &str| match line.starts_with("# ") {
        true => format!("{line}\n"),
        false => format!("{}\n", line.trim_start_matches('#')),
    };
    let text = read("awc-user/dist/awcd.toml");
    text.lines().map(uncomment).collect()
}

#[test]
fn the_example_as_shipped_changes_nothing() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let shipped = read("awc-user/dist/awcd.toml");
    assert_eq!(settings(&sandbox, &shipped), settings(&sandbox, ""));
}

#[test]
fn line_ends_a_byte_order_mark_case_and_spacing_change_nothing() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let example = example();
    let reserve = |text: &str| {
        let mut settings = settings(&sandbox, text).into_iter();
        settings.find(|(key, _)| key == "cache.min_free_bytes")?.1
    };
    assert_eq!(reserve(&example), Some((50_u64 << 30).to_string()));
    let decimal = example.replace("50GiB", "50gb");
    assert_eq!(reserve(&decimal).unwrap(), "50000000000");
    for variant in [
        example.replace('\n', "\r\n"),
        format!("\u{feff}{}", example.replace('\n', " \t\r\n")),
        example.trim_end().replace(" = ", "="),
        example.replace("50GiB", "50 GiB"),
        example.replace("50GiB", "50gib"),
        example.replace('"', "'"),
    ] {
        let same = settings(&sandbox, &variant) == settings(&sandbox, &example);
        assert!(same, "{variant}");
    }
}

#[test]
fn a_slip_is_refused_with_its_line_and_its_fix() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let example = format!("\u{feff}{}", example().replace('\n', "\r\n"));
    for (right, wrong, fix) in [
        ("50GiB", "1,5G", r#"write "1.5G""#),
        ("50GiB", "5%", r#"such as "50GiB""#),
        ("min_free_bytes", "min_fre_bytes", "cache.min_free_bytes?"),
        ("[metrics]", "[Metrics]", "did you mean metrics?"),
        ("[1001]", "1001", "put [ and ] around it"),
        (r#""50GiB""#, "50GiB", "quote"),
        (r#""build""#, "“build”", "quote"),
    ] {
        let line = 1 + example.lines().position(|l| l.contains(right)).unwrap();
        let mut awcd = check_config(&sandbox, example.replace(right, wrong));
        let output = awcd.output().unwrap();
        let message = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(1), "{wrong}");
        let has_line = message.contains(&format!("line {line}"));
        assert!(has_line && message.contains(fix), "{message}");
    }
}

#[test]
fn another_encoding_is_refused_by_name() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let text = format!("\u{feff}{}", example());
    let utf16: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let output = check_config(&sandbox, utf16).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("text file in UTF-8"));
}
