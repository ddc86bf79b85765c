//! Measures the 99th percentile of the operator's `status` latency, on an idle daemon and while one
//! tenant floods the socket. Like `awc status`, each sample opens a connection for one request.

use awc_tests::{Connection, Daemon, Flood, Sandbox};
use std::thread::sleep;
use std::time::{Duration, Instant};

const TENANT: u32 = 60_001;
const ROUNDS: usize = 4;
const SAMPLES_A_ROUND: usize = 500;
const PAUSE: Duration = Duration::from_millis(2);
const TARGET: f64 = 5.0;

fn main() {
    let Some(sandbox) = Sandbox::new() else {
        return;
    };
    let config = format!("pressure.volumes = []\n[[tenants]]\nname = \"flood\"\nuids = [{TENANT}]");
    let daemon = Daemon::start(&sandbox, &config);

    // Idle and flooded rounds alternate, so that other load on the machine affects both alike.
    let (mut idle, mut flooded) = (Vec::new(), Vec::new());
    let (mut answered, mut flooding) = (0, Duration::ZERO);
    for _ in 0..ROUNDS {
        idle.extend(sample(&daemon));
        let started = Instant::now();
        let flood = Flood::start(&daemon, TENANT);
        sleep(Duration::from_millis(200));
        flooded.extend(sample(&daemon));
        let (served, refused) = flood.stop();
        answered += served + refused;
        flooding += started.elapsed();
    }
    let (idle, flooded) = (p99(idle), p99(flooded));
    let ratio = flooded.div_duration_f64(idle);
    let verdict = if ratio <= TARGET { "met" } else { "MISSED" };
    let rate = answered as f64 / flooding.as_secs_f64();
    println!(
        "the tenant's {} connections got {rate:.0} answers a second",
        Flood::CONNECTIONS
    );
    println!(
        "operator's status: idle p99 {idle:.2?}, flood p99 {flooded:.2?}, ratio {ratio:.2}  target at most {TARGET}  {verdict}"
    );
}

fn sample(daemon: &Daemon) -> Vec<Duration> {
    let once = |_| {
        sleep(PAUSE);
        let started = Instant::now();
        assert_eq!(Connection::open(daemon, 0).get("/v1/status").status, 200);
        started.elapsed()
    };
    (0..SAMPLES_A_ROUND).map(once).collect()
}

fn p99(mut samples: Vec<Duration>) -> Duration {
    samples.sort();
    samples[samples.len() * 99 / 100]
}
