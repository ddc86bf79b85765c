use crate::manual::pages::{Page, assert_agree, checkout, files, read};
use std::collections::BTreeSet;

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let (mut followed, mut broken) = (0, Vec::new());
    for page in Page::all() {
        for link in page.links().into_iter().filter(|l| !l.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = match file {
                "" => page.path.clone(),
                _ => page.path.with_file_name(file),
            };
            if !target.exists() || !(anchor.is_empty() || Page::open(target).has_anchor(anchor)) {
                broken.push(format!("{}: {link}", page.path.display()));
            }
            followed += 1;
        }
    }
    assert!(followed > 0 && broken.is_empty(), "{broken:#?}");
}

#[test]
fn the_index_lists_every_page() {
    let index = Page::open("docs/README.md");
    let links = index.links().into_iter().filter(|l| !l.contains('/'));
    let pages = files("docs", "md").into_iter();
    let names = pages.map(|page| page.file_name().unwrap().to_str().unwrap().to_owned());
    assert_agree(
        "docs/README.md",
        &links.map(Into::into).collect(),
        &names.filter(|name| name != "README.md").collect(),
    );
}

#[test]
fn the_architecture_has_every_module_of_the_daemon() {
    let page = Page::open("docs/architecture.md");
    let rows = page.rows("module");
    let names = rows.iter().flat_map(|row| row.cells[0].split(", "));
    let listed = names.map(|name| name.trim_matches('`').to_owned());
    let library = read("awc-user/src/lib.rs");
    let declared = |line: &str| Some(line.strip_prefix("mod ")?.strip_suffix(';')?.to_owned());
    let modules: BTreeSet<_> = library.lines().filter_map(declared).collect();
    assert_agree("docs/architecture.md", &listed.collect(), &modules);
    for row in page.rows("place") {
        let place = row.cells[0].trim_matches('`');
        assert!(checkout().join(place).exists(), "there is no {place}");
    }
}
