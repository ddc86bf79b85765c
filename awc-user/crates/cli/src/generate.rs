//! `awc generate`: man pages and shell completions, made from both programs' command lines.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::Path,
    process::ExitCode,
};

use clap::Command;
use clap_complete::{Generator, Shell};
use clap_mangen::Man;

use crate::error::Error;

/// The directory in which each shell finds completions, beneath one such as `/usr/local/share`.
const SHELLS: [(Shell, &str); 3] = [
    (Shell::Bash, "bash-completion/completions"),
    (Shell::Fish, "fish/vendor_completions.d"),
    (Shell::Zsh, "zsh/site-functions"),
];

pub(super) fn run(share: &Path, awcd: Command) -> Result<ExitCode, Error> {
    for (program, section) in [(super::help::command(false), "1"), (awcd, "8")] {
        let name = program.get_name().to_owned();
        let mut program = program.bin_name(&name).disable_help_subcommand(true);
        program.build();
        pages(&program, section, &share.join(format!("man/man{section}")))?;
        for (shell, directory) in SHELLS {
            write(&share.join(directory), &shell.file_name(&name), |file| {
                shell.try_generate(&program, file)
            })?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Writes a man page for `command`, and one for each command beneath it.
fn pages(command: &Command, section: &str, directory: &Path) -> Result<(), Error> {
    let source = concat!("AWC ", env!("CARGO_PKG_VERSION"));
    let page = Man::new(command.clone()).section(section).source(source);
    write(directory, &page.get_filename(), |file| page.render(file))?;
    (command.get_subcommands()).try_for_each(|inner| pages(inner, section, directory))
}

fn write(
    directory: &Path,
    name: &str,
    render: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<(), Error> {
    let path = directory.join(name);
    fs::create_dir_all(directory)
        .and_then(|()| render(&mut File::create(&path)?))
        .map_err(|error| Error::File("write", path, error))
}
