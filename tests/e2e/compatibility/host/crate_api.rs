//! The public items of the two library crates, read from their sources.
//!
//! This relies on two things that `cargo xtask lint` enforces: the sources are laid out as rustfmt
//! lays them out, and every item that is marked `pub` can be reached from outside its crate.

use super::interface::Lines;
use crate::manual::pages::{files, read};
use std::path::Path;

pub(super) fn add(source: &Path, lines: &mut Lines) {
    for name in ["governor", "sqlite-guard"] {
        for file in files(source.join("awc-user/crates").join(name).join("src"), "rs") {
            let items = public_items(&read(file));
            lines.extend(items.into_iter().map(|item| format!("crate {name} {item}")));
        }
    }
}

/// Signatures, fields, variants, derived traits and exported names. A member follows the first line
/// of its type or its `impl`.
fn public_items(source: &str) -> Vec<String> {
    let (mut items, mut outer, mut derived) = (Vec::new(), String::new(), "");
    let mut rest = source.lines();
    while let Some(line) = rest.next() {
        let member = line.strip_prefix("    ").unwrap_or_default();
        let is_variant = outer.starts_with("pub enum") && member.starts_with(char::is_uppercase);
        if let Some(traits) = line.strip_prefix("#[derive(") {
            derived = traits.trim_end_matches(")]");
        } else if line.starts_with("pub use ") {
            let statement = join_until(line, &mut rest, &[';']);
            let names = statement
                .rsplit([':', '{'])
                .next()
                .unwrap()
                .trim_start_matches("pub use ");
            let names = names.split([',', '}', ' ']).filter(|name| !name.is_empty());
            items.extend(names.map(|name| format!("exports {name}")));
        } else if line.starts_with(char::is_alphabetic) {
            outer = join_until(line, &mut rest, &['{', '}', ';']);
            if outer.starts_with("pub ") {
                let traits = derived.split(", ").filter(|name| !name.is_empty());
                items.extend(traits.map(|name| format!("{outer} derives {name}")));
                items.push(outer.clone());
            }
            derived = "";
        } else if member.starts_with("pub ") || is_variant {
            let ends: &[char] = if member.contains("fn ") {
                &['{', '}']
            } else {
                &['{', ',', ';']
            };
            // A constant's value is no part of its signature.
            let member = match member.split_once(" = ") {
                Some((constant, _)) if constant.starts_with("pub const ") => constant.to_owned(),
                _ => join_until(member, &mut rest, ends),
            };
            items.push(format!("{outer} :: {member}"));
        }
    }
    items
}

/// Joins lines up to the first that ends with one of `ends`, as if rustfmt had not wrapped them.
fn join_until<'a>(first: &str, rest: &mut impl Iterator<Item = &'a str>, ends: &[char]) -> String {
    let mut joined = first.to_owned();
    while !joined.ends_with(ends)
        && let Some(line) = rest.next()
    {
        joined = format!("{joined} {}", line.trim());
    }
    let unwrapped = joined.replace("( ", "(").replace(", )", ")");
    unwrapped
        .trim_end_matches(['{', '}', ',', ';', ' '])
        .to_owned()
}
