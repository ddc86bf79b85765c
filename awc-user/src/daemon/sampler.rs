//! The sampler's thread samples the probes on a timer and when their maps fill, and
//! records each change of level with the top writers at that moment.

use std::{
    sync::{Arc, mpsc::Receiver},
    thread,
    time::{Duration, Instant},
};

use awc_text::{Bytes, Visible};
use tokio::sync::watch;

use crate::{
    disks::{observe::Observer, pressure::Transition},
    service::RecentTransitions,
};

const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);

pub(super) enum SamplerTask {
    Sample,
    Record(Transition),
}

pub(super) fn run(
    observer: Option<Arc<Observer>>,
    sampler: &Receiver<SamplerTask>,
    recent: &watch::Sender<RecentTransitions>,
) -> ! {
    loop {
        let first = sampler.recv_timeout(SAMPLE_INTERVAL).ok();
        let waiting: Vec<_> = first.into_iter().chain(sampler.try_iter()).collect();
        let started = Instant::now();
        observer.iter().for_each(|observer| observer.sample());
        let took = started.elapsed();
        for task in waiting {
            let SamplerTask::Record(mut transition) = task else {
                continue;
            };
            if let Some(observer) = &observer {
                transition.top_writers = observer.top_writers(&transition.volume);
            }
            log(&transition);
            recent.send_modify(|recent| recent.push(transition));
        }
        // However fast cgroups come and go, sampling gets a third of one core at most.
        if took > Duration::from_millis(1) {
            thread::sleep(SAMPLE_INTERVAL.min(2 * took));
        }
    }
}

fn log(transition: &Transition) {
    metrics::counter!("awc_pressure_transitions_total", "to" => transition.to.label()).increment(1);
    let Transition {
        volume, from, to, ..
    } = transition;
    let cause = transition.cause.map(|cause| cause.to_string());
    let cause = cause.unwrap_or_else(|| "recovered".into());
    let writers = transition.top_writers.iter();
    let writers: Vec<_> = writers
        .map(|(name, bytes)| format!("{} {}", Visible(name), Bytes(*bytes)))
        .collect();
    if to > from {
        tracing::warn!(?volume, %from, %to, top_writers = writers.join(", "), "pressure rose: {cause}");
    } else {
        tracing::info!(?volume, %from, %to, "pressure fell: {cause}");
    }
}
