//! Tests that the forecast is steady for a file that grows in steps.

use super::server::{Server, volume_with};
use crate::support::number;
use awc_tests::{Fs, MIB, Sandbox, on_each_filesystem};
use std::thread;
use std::time::{Duration, Instant};

const STEP_BYTES: u64 = 4 * MIB;
/// A forecast from the last five seconds alone would see no growth for part of each period.
const PERIOD: Duration = Duration::from_secs(7);
const STEPS_TO_LEARN_FROM: u32 = 4;
const STEPS_TO_CHECK: u32 = 2;

on_each_filesystem!(a_file_that_grows_in_steps_gets_a_steady_forecast);

fn a_file_that_grows_in_steps_gets_a_steady_forecast(sandbox: &Sandbox, fs: Fs) {
    let volume = volume_with(sandbox, fs, 700 * MIB);
    let server = Server::start(sandbox, &volume);
    let append = format!("dd if=/dev/zero bs={STEP_BYTES} count=1 status=none >> export.csv");

    let (started, mut readings) = (Instant::now(), Vec::new());
    for step in 1..STEPS_TO_LEARN_FROM + STEPS_TO_CHECK {
        server.run("export.service", &append);
        while started.elapsed() < PERIOD * step {
            thread::sleep(Duration::from_millis(500));
            if step >= STEPS_TO_LEARN_FROM {
                readings.push(server.status());
            }
        }
    }

    for status in &readings {
        assert!(status["forecast"].is_object(), "{status:#}");
    }
    let times = Vec::from_iter(readings.iter().map(|it| number(&it["full_in_seconds"])));
    let steps_left = number(&server.status()["free_bytes"]) / STEP_BYTES as f64;
    let truth = steps_left * PERIOD.as_secs_f64();
    let least = times.iter().copied().fold(f64::MAX, f64::min);
    let most = times.iter().copied().fold(0.0, f64::max);
    assert!(most < 1.5 * least, "the forecast jumps: {times:.0?}");
    assert!(
        least > truth / 1.5 && most < truth * 1.5,
        "the volume will be full in {truth:.0} s, not in {times:.0?}"
    );
}
