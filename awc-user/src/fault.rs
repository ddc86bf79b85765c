//! Points at which a test can make the daemon fail, die or wait. A release build has none.
//!
//! `AWC_TEST_FAULT` names a file. If that reads `kill N` or `enospc N`, the point after the next N
//! does so, and leaves its name there. If it reads `wait NAME`, that point waits until the file goes.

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
    let (action, argument) = order.split_once(' ').unwrap_or_default();
    let report = || fs::write(&file, format!("reached {name}"));
    match (action, argument.parse::<u32>()) {
        ("wait", _) if argument == name.to_string() => {
            report()?;
            drop(turn);
            while fs::exists(&file)? {
                thread::sleep(Duration::from_millis(2));
            }
            Ok(())
        }
        ("kill", Ok(0)) => report().and_then(|()| Ok(kill_process(getpid(), Signal::KILL)?)),
        ("enospc", Ok(0)) => report().and(Err(rustix::io::Errno::NOSPC.into())),
        ("kill" | "enospc", Ok(left)) => fs::write(&file, format!("{action} {}", left - 1)),
        _ => Ok(()),
    }
}
