//! An uncontended claim and release, beside a tokio semaphore's. Rounds alternate between the two
//! and the median is reported, so noise on the machine falls on both alike.

use std::{hint::black_box, sync::Arc, time::Instant};

use awc_governor::{Claim, Governor, Lane, Permit, Reserve, Settings, TenantKey};
use tokio::sync::Semaphore;

const ROUNDS: usize = 201;
const CLAIMS_PER_ROUND: u32 = 20_000;
const TARGET: f64 = 2.0;

async fn nanos_per_claim<T, E>(claim: &impl AsyncFn() -> Result<T, E>) -> f64 {
    let start = Instant::now();
    for _ in 0..CLAIMS_PER_ROUND {
        let permit = claim().await;
        assert!(black_box(&permit).is_ok(), "an idle limiter refused");
    }
    start.elapsed().as_secs_f64() * 1e9 / f64::from(CLAIMS_PER_ROUND)
}

async fn compare<A, B, E, F>(
    what: &str,
    ours: impl AsyncFn() -> Result<A, E>,
    peer: impl AsyncFn() -> Result<B, F>,
) {
    let mut rounds = [Vec::new(), Vec::new()];
    for _ in 0..ROUNDS {
        rounds[0].push(nanos_per_claim(&ours).await);
        rounds[1].push(nanos_per_claim(&peer).await);
    }
    let [ours, peer] = rounds.map(|mut nanos| {
        nanos.sort_by(f64::total_cmp);
        nanos[ROUNDS / 2]
    });
    let ratio = ours / peer;
    let verdict = if ratio <= TARGET { "met" } else { "missed" };
    println!(
        "{what:<42} ours {ours:5.1} ns  tokio semaphore {peer:5.1} ns  ratio {ratio:.2}  \
         target at most {TARGET}x  {verdict}"
    );
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let governor = Governor::new(Settings::default())?;
    let semaphore = Arc::new(Semaphore::new(100));
    let reserve = Reserve::new(4);
    // The dearest kind of claim: it has a tenant, memory and a reserve.
    let claim = Claim::new(Lane::Read).tenant(TenantKey::new(1));
    let claim = claim.memory(4096).leaving(&reserve);

    // Unconstrained, or the semaphore would also pay for yielding to the scheduler.
    tokio::task::unconstrained(async {
        compare(
            "governor try_admit and release",
            async || governor.try_admit(black_box(claim)),
            async || semaphore.try_acquire(),
        )
        .await;
        compare(
            "governor admit and release",
            async || governor.admit(black_box(claim)).await,
            async || semaphore.acquire().await,
        )
        .await;
        compare(
            "governor admit and release, owned permit",
            async || {
                let permit = governor.admit(black_box(claim)).await;
                permit.map(Permit::into_owned)
            },
            async || Arc::clone(&semaphore).acquire_owned().await,
        )
        .await;
    })
    .await;
    Ok(())
}
