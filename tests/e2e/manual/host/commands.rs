//! The commands in the manual, against what `awc --help` offers.

use crate::manual::pages::{Page, spans};
use awc_tests::{Sandbox, run};
use std::collections::BTreeMap;

/// Each command, such as `awc cache pin`, with its long options.
type Commands = BTreeMap<String, Vec<String>>;

fn commands(sandbox: &Sandbox) -> Commands {
    let mut found = Commands::new();
    let mut unread = vec!["awc".to_owned()];
    while let Some(command) = unread.pop() {
        let words = command.split(' ').skip(1);
        let help = run(sandbox.program("awc").args(words).arg("-h"));
        let section = |title: &str| {
            let lines = help.lines().skip_while(|&line| line != title).skip(1);
            Vec::from_iter(lines.take_while(|line| !line.is_empty()))
        };
        for line in section("Commands:") {
            let name = line.split_whitespace().next().filter(|&n| n != "help");
            unread.extend(name.map(|name| format!("{command} {name}")));
        }
        let long = |line: &str| Some(options(line).first()?.to_string());
        let options = section("Options:").into_iter().filter_map(long).collect();
        found.insert(command, options);
    }
    found
}

/// The long options before any `--`.
fn options(line: &str) -> Vec<&str> {
    let words = line.split([' ', '[', ']', '=', ',']);
    let own = words.take_while(|&word| word != "--");
    own.filter(|word| word.starts_with("--")).collect()
}

/// The most specific command that `line` begins with.
fn command_of<'a>(commands: &'a Commands, line: &str) -> Option<&'a String> {
    let line = format!("{} ", line.replace(['[', ']'], ""));
    (commands.keys()).rfind(|command| line.starts_with(&format!("{command} ")))
}

#[test]
fn the_manual_has_every_command_and_option() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let commands = commands(&sandbox);
    let page = Page::open("docs/commands.md");
    let spans = spans(&page.prose);
    let whole = |span: &&str| format!("awc {}", span.trim_start_matches("awc "));
    let named = |span| command_of(&commands, &whole(span));
    let named: Vec<_> = spans.iter().filter_map(named).collect();
    let shown: Vec<_> = spans.iter().flat_map(|span| options(span)).collect();
    let mut missing = Vec::new();
    for (command, options) in &commands {
        if !named.iter().any(|name| name.starts_with(command)) {
            missing.push(command.clone());
        }
        let is_missing = |option: &&String| !shown.contains(&option.as_str());
        missing.extend((options.iter().filter(is_missing)).map(|o| format!("{command} {o}")));
    }
    assert!(commands.contains_key("awc cache pin"), "{commands:?}");
    assert!(missing.is_empty(), "docs/commands.md lacks {missing:#?}");
}

#[test]
fn every_command_that_a_page_shows_exists_with_its_options() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let commands = commands(&sandbox);
    let (mut checked, mut wrong) = (0, Vec::new());
    for page in Page::all() {
        let scripts = page.blocks.iter().filter(|(language, _)| language == "sh");
        let lines = scripts.flat_map(|(_, script)| script.lines());
        let parts = lines.chain(spans(&page.prose)).flat_map(|code| {
            let code = code.split(" #").next().unwrap_or_default();
            code.split(['|', '$', ';', '&'])
        });
        for part in parts {
            let line = part.trim().trim_start_matches("sudo ").replace('\n', " ");
            let Some(command) = command_of(&commands, &line) else {
                continue;
            };
            let is_known = *command != "awc" || line == "awc" || line.starts_with("awc -");
            let has = |option: &&str| commands[command].iter().any(|own| own == option);
            if !is_known || !options(&line).iter().all(has) {
                wrong.push(format!("{}: {line}", page.path.display()));
            }
            checked += 1;
        }
    }
    assert!(checked > 0 && wrong.is_empty(), "{wrong:#?}");
}
