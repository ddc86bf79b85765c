//! One tenant floods a small governor. A second tenant gets the next free slot, and the operator
//! does not wait at all.

use std::time::{Duration, Instant};

use awc_governor::{Claim, Gate, Governor, Lane, Reserve, Settings, TenantKey};
use tokio::{task::JoinSet, time::sleep};

static OPERATOR_RESERVE: Reserve = Reserve::new(2);

fn write_by(tenant: u16) -> Claim<'static> {
    let claim = Claim::new(Lane::Write).tenant(TenantKey::new(tenant));
    claim.memory(1 << 20).leaving(&OPERATOR_RESERVE)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut settings = Settings::default();
    settings.max_concurrency = 10;
    settings.max_waiters_per_tenant = 100;
    let governor = Governor::new(settings)?;

    let mut flood = JoinSet::new();
    for _ in 0..200 {
        let governor = governor.clone();
        flood.spawn(async move {
            let _permit = governor.admit(write_by(1)).await?;
            sleep(Duration::from_millis(50)).await;
            Ok::<_, awc_governor::Refusal>(())
        });
    }
    sleep(Duration::from_millis(10)).await;
    let now = governor.snapshot();
    println!("flood: {} running, {} parked", now.running, now.waiting);

    for (who, claim) in [
        ("operator", Claim::new(Lane::Cheap)),
        ("second tenant", write_by(2)),
    ] {
        let start = Instant::now();
        let _permit = governor.admit(claim).await?;
        println!("{who}: admitted after {:.1?}", start.elapsed());
    }

    if let Some(refusal) = flood.join_all().await.into_iter().find_map(Result::err) {
        let count = governor.snapshot().sheds(Gate::TenantWaiters);
        println!("flood: {count} times {refusal}");
    }
    Ok(())
}
