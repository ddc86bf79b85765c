//! Reads the checkout's Markdown, as far as the manual uses it.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

pub(crate) fn checkout() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// A file of the checkout.
#[track_caller]
pub(crate) fn read(path: impl AsRef<Path>) -> String {
    let path = checkout().join(path);
    fs::read_to_string(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}

/// The files at any depth of one of the checkout's directories that have this extension.
pub(crate) fn files(directory: impl AsRef<Path>, extension: &str) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for entry in fs::read_dir(checkout().join(directory)).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            found.extend(files(&path, extension));
        } else if path.extension().is_some_and(|own| own == extension) {
            found.push(path);
        }
    }
    found
}

/// The code spans of some text.
pub(crate) fn spans(text: &str) -> Vec<&str> {
    text.split('`').skip(1).step_by(2).collect()
}

/// Fails with what each side has that the other lacks.
#[track_caller]
pub(crate) fn assert_agree(page: &str, listed: &BTreeSet<String>, real: &BTreeSet<String>) {
    let missing: Vec<_> = real.difference(listed).collect();
    let stale: Vec<_> = listed.difference(real).collect();
    assert!(
        !real.is_empty() && missing.is_empty() && stale.is_empty(),
        "{page} lacks {missing:?}, and should not have {stale:?}"
    );
}

pub(crate) struct Page {
    pub path: PathBuf,
    /// All but the fenced blocks.
    pub prose: String,
    /// Each fenced block's language and text.
    pub blocks: Vec<(String, String)>,
}

/// A row of a table.
pub(crate) struct Row<'a> {
    /// The heading of the section that it is in.
    pub section: &'a str,
    pub columns: Vec<&'a str>,
    pub cells: Vec<&'a str>,
}

impl<'a> Row<'a> {
    pub(crate) fn cell(&self, column: &str) -> Option<&'a str> {
        Some(self.cells[self.columns.iter().position(|&own| own == column)?])
    }
}

impl Page {
    #[track_caller]
    pub(crate) fn open(path: impl AsRef<Path>) -> Self {
        let text = read(&path);
        let parts = || text.split("```");
        let block = |block: &str| {
            let (language, text) = block.split_once('\n').unwrap();
            (language.to_owned(), text.to_owned())
        };
        Self {
            path: checkout().join(path),
            prose: parts().step_by(2).collect(),
            blocks: parts().skip(1).step_by(2).map(block).collect(),
        }
    }

    /// The manual and every README.
    pub(crate) fn all() -> Vec<Self> {
        let top = [checkout().join("README.md")];
        let beneath = [files("docs", "md"), files("awc-user", "md")].concat();
        beneath.into_iter().chain(top).map(Self::open).collect()
    }

    /// The rows of the tables whose first column has this heading.
    pub(crate) fn rows(&self, first_column: &str) -> Vec<Row<'_>> {
        let (mut section, mut header, mut rows) = ("", None, Vec::new());
        for line in self.prose.lines() {
            section = heading(line).unwrap_or(section);
            let Some(inner) = line.strip_prefix('|').and_then(|l| l.strip_suffix('|')) else {
                header = None;
                continue;
            };
            let cells: Vec<_> = inner.split('|').map(str::trim).collect();
            match &header {
                None => header = Some(cells),
                Some(columns) if columns[0] == first_column && cells[0] != "---" => {
                    rows.push(Row {
                        section,
                        columns: columns.clone(),
                        cells,
                    });
                }
                Some(_) => {}
            }
        }
        rows
    }

    /// The targets of its links.
    pub(crate) fn links(&self) -> Vec<&str> {
        let starts = self.prose.split("](").skip(1);
        starts.filter_map(|rest| rest.split(')').next()).collect()
    }

    /// Whether `#anchor` leads to one of its headings, by GitHub's rule.
    pub(crate) fn has_anchor(&self, anchor: &str) -> bool {
        self.prose.lines().filter_map(heading).any(|heading| {
            let mut slug = heading.to_lowercase().replace(' ', "-");
            slug.retain(|c| c.is_alphanumeric() || "-_".contains(c));
            slug == anchor
        })
    }
}

fn heading(line: &str) -> Option<&str> {
    line.strip_prefix('#')?
        .trim_start_matches('#')
        .strip_prefix(' ')
}
