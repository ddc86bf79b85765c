//! `awc export`. The output file gets its name only once it is complete and synced.

use std::{
    fs::{File, Permissions},
    io::{self, IsTerminal, Write},
    os::{fd::AsFd, unix::fs::PermissionsExt},
    path::Path,
    process::ExitCode,
};

use awc_protocol::client::Client;
use awc_text::{Bytes, Visible};
use serde_json::json;

use crate::{error::Error, output};

/// Downloads `first` to the path `to`, or `fallback` if the daemon does not find `first`.
pub(super) fn run(
    client: &Client,
    (first, fallback): (&String, Option<&String>),
    to: &Path,
    json: bool,
) -> Result<ExitCode, Error> {
    let failed = |cause| Error::File("write", to.into(), cause);
    let receive = |mut file: &File| {
        if file.is_terminal() {
            let advice = "a tar cannot go to a terminal; pipe it on, or name a file";
            return Err(Error::Usage(advice.into()));
        }
        let bar = super::progress(None);
        let mut download = |route| {
            client.download(route, |piece| {
                bar.inc(piece.len() as u64);
                file.write_all(piece).map_err(failed)
            })
        };
        let warning = match (download(first), fallback) {
            (Err(error), Some(route)) if error.code() == "NOT_FOUND" && bar.position() == 0 => {
                download(route)?
            }
            (outcome, _) => outcome?,
        };
        warning.iter().for_each(|text| output::warn(text));
        Ok(bar.position())
    };
    if to == Path::new("-") {
        let stdout = io::stdout().as_fd().try_clone_to_owned().map_err(failed)?;
        receive(&stdout.into())?;
        return Ok(ExitCode::SUCCESS);
    }
    let existing = to.metadata().ok();
    // A pipe or a device must not be replaced.
    if existing.as_ref().is_some_and(|file| !file.is_file()) {
        receive(&File::options().write(true).open(to).map_err(failed)?)?;
        return Ok(ExitCode::SUCCESS);
    }
    let real = to.canonicalize().or_else(|_| std::path::absolute(to));
    let real = real.map_err(failed)?;
    let permissions = existing.map_or(Permissions::from_mode(0o666), |file| file.permissions());
    let partial = tempfile::Builder::new()
        .prefix(".awc-export-")
        .suffix(".partial")
        .permissions(permissions)
        .tempfile_in(real.parent().unwrap_or(&real))
        .map_err(failed)?;
    let bytes = receive(partial.as_file())?;
    partial.as_file().sync_all().map_err(failed)?;
    let persisted = partial.persist(&real);
    persisted.map_err(|error| failed(error.error))?;
    // The rename must be durable too, since the user may delete the workspace next. A directory
    // that the user may write but not read cannot be synced.
    if let Ok(directory) = File::open(real.parent().unwrap_or(&real)) {
        directory.sync_all().map_err(failed)?;
    }
    let path = to.to_string_lossy();
    match json {
        true => output::json(&json!({"path": path, "bytes": bytes}).to_string())?,
        false => output::lines(&[format!("Wrote {} to {}.", Bytes(bytes), Visible(&path))])?,
    }
    Ok(ExitCode::SUCCESS)
}
