//! Fault injection: points where a test can make a debug build of the daemon fail, die or wait.
//!
//! `AWC_TEST_FAULT` names a control file. If the file reads `ACTION NAME N`, the point NAME passes
//! N times, then writes `reached` to the file and acts: `kill`, `enospc`, or `wait` until the file
//! is deleted. If the file starts with `trace`, each point appends its name. The point at a write
//! to the store is named after the first component of the object's key.

use std::io;

#[cfg(not(debug_assertions))]
pub(crate) fn point(_: impl std::fmt::Display) -> io::Result<()> {
    Ok(())
}

#[cfg(debug_assertions)]
pub(crate) fn point(name: impl std::fmt::Display) -> io::Result<()> {
    use std::{env, fs, thread, time::Duration};

    use rustix::process::{Signal, getpid, kill_process};

    static FILE_LOCK: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
    let Some(file) = env::var_os("AWC_TEST_FAULT") else {
        return Ok(());
    };
    let lock = FILE_LOCK.lock();
    let command = fs::read_to_string(&file).unwrap_or_default();
    let name = name.to_string();
    let name = name.split('/').next().unwrap_or_default();
    let (action, left) = match Vec::from_iter(command.split(' '))[..] {
        ["trace", ..] => return fs::write(&file, format!("{command} {name}")),
        [action, wanted, left] if wanted == name => (action, left.parse().unwrap_or(0u32)),
        _ => return Ok(()),
    };
    if left > 0 {
        return fs::write(&file, format!("{action} {name} {}", left - 1));
    }
    fs::write(&file, "reached")?;
    drop(lock);
    match action {
        "kill" => kill_process(getpid(), Signal::KILL)?,
        "enospc" => return Err(rustix::io::Errno::NOSPC.into()),
        _ => {}
    }
    while fs::exists(&file)? {
        thread::sleep(Duration::from_millis(2));
    }
    Ok(())
}
