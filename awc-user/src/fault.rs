//! Points at which a test can make the daemon fail, die or wait. A release build has none.
//!
//! `AWC_TEST_FAULT` names a file. If that reads `ACTION NAME N`, the point of that name lets N go by,
//! then writes `reached` there and acts: `kill`, `enospc`, or `wait` until the file goes. If it starts
//! with `trace`, each point adds its name. A write to the store is named by its key's first part.

use std::io;

#[cfg(not(debug_assertions))]
pub(crate) fn point(_: impl std::fmt::Display) -> io::Result<()> {
    Ok(())
}

#[cfg(debug_assertions)]
pub(crate) fn point(name: impl std::fmt::Display) -> io::Result<()> {
    use std::{env, fs, thread, time::Duration};

    use rustix::process::{Signal, getpid, kill_process};

    static TURN: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
    let Some(file) = env::var_os("AWC_TEST_FAULT") else {
        return Ok(());
    };
    let turn = TURN.lock();
    let order = fs::read_to_string(&file).unwrap_or_default();
    let name = name.to_string();
    let name = name.split('/').next().unwrap_or_default();
    let (action, left) = match Vec::from_iter(order.split(' '))[..] {
        ["trace", ..] => return fs::write(&file, format!("{order} {name}")),
        [action, wanted, left] if wanted == name => (action, left.parse().unwrap_or(0u32)),
        _ => return Ok(()),
    };
    if left > 0 {
        return fs::write(&file, format!("{action} {name} {}", left - 1));
    }
    fs::write(&file, "reached")?;
    drop(turn);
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
