//! The share of the last ten seconds that a volume spent stalled, from the probes and from PSI.

use std::{collections::VecDeque, fmt, time::Duration};

use awc_sys::psi::Stalled;

pub(crate) const WINDOW: Duration = Duration::from_secs(10);

/// Hundredths of a percent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct BasisPoints(pub u64);

impl BasisPoints {
    pub(crate) const WHOLE: u64 = 10_000;

    pub(crate) fn ratio(self) -> f64 {
        self.0 as f64 / Self::WHOLE as f64
    }
}

impl fmt::Display for BasisPoints {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.0}%", self.ratio() * 100.0)
    }
}

/// Which sources of stall the config allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum StallSource {
    Auto,
    Only(Source),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    Ebpf,
    Psi,
}

impl Source {
    pub(crate) fn label(self) -> &'static str {
        match self {
            Self::Ebpf => "ebpf",
            Self::Psi => "psi",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stall {
    pub source: Source,
    pub some: BasisPoints,
    pub full: BasisPoints,
}

/// One volume's stall. An input that is absent from the latest sample is not reported.
#[derive(Default)]
pub(crate) struct StallMeter {
    ebpf: Option<Window>,
    psi: Option<Window>,
}

impl StallMeter {
    /// Adds the stall that each input saw since the last sample. `long_wait` says that a task
    /// which uses this volume has been waiting for I/O past the stall threshold.
    pub(crate) fn record(
        &mut self,
        allowed: StallSource,
        now: Duration,
        probe: Option<Stalled>,
        long_wait: bool,
        psi: Option<Stalled>,
    ) {
        let probe = probe.filter(|_| allowed != StallSource::Only(Source::Psi));
        let psi = psi.filter(|_| allowed != StallSource::Only(Source::Ebpf));
        // PSI covers the host, and any busy disk raises it. It counts for this volume only while
        // the probes confirm it, or if there are no probes.
        let corroborated = probe.is_none_or(|probe| long_wait || !probe.some.is_zero());
        let psi = psi.map(|psi| Some(psi).filter(|_| corroborated).unwrap_or_default());
        for (window, stalled) in [(&mut self.ebpf, probe), (&mut self.psi, psi)] {
            match stalled {
                Some(stalled) => window.get_or_insert_default().record(now, stalled),
                None => *window = None,
            }
        }
    }

    pub(crate) fn stalls(&self) -> Vec<Stall> {
        let windows = [(Source::Ebpf, &self.ebpf), (Source::Psi, &self.psi)].into_iter();
        let stalls = windows.filter_map(|(source, window)| Some(window.as_ref()?.stall(source)));
        stalls.collect()
    }
}

/// The samples in the window that saw any stall.
#[derive(Default)]
struct Window(VecDeque<(Duration, Stalled)>);

impl Window {
    fn record(&mut self, now: Duration, stalled: Stalled) {
        while self.0.front().is_some_and(|&(at, _)| at + WINDOW <= now) {
            self.0.pop_front();
        }
        if stalled != Stalled::default() {
            self.0.push_back((now, stalled));
        }
    }

    fn stall(&self, source: Source) -> Stall {
        let share = |part: fn(&Stalled) -> Duration| {
            let total: Duration = self.0.iter().map(|(_, stalled)| part(stalled)).sum();
            let points = total.as_micros() * u128::from(BasisPoints::WHOLE) / WINDOW.as_micros();
            let points = u64::try_from(points).unwrap_or(u64::MAX);
            BasisPoints(points.min(BasisPoints::WHOLE))
        };
        Stall {
            source,
            some: share(|stalled| stalled.some),
            full: share(|stalled| stalled.full),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);
    const QUIET: Stalled = Stalled {
        some: Duration::ZERO,
        full: Duration::ZERO,
    };
    const HUNG: Stalled = Stalled {
        some: SECOND,
        full: SECOND,
    };

    /// "Some" for each source after four seconds of a fully stalled host.
    fn after(allowed: StallSource, probe: Option<Stalled>, long_wait: bool) -> Vec<(Source, u64)> {
        let mut meter = StallMeter::default();
        for second in 1..=4 {
            meter.record(allowed, second * SECOND, probe, long_wait, Some(HUNG));
        }
        let stalls = meter.stalls().into_iter();
        stalls.map(|stall| (stall.source, stall.some.0)).collect()
    }

    #[test]
    fn psi_counts_only_while_the_probes_corroborate_it() {
        use Source::*;
        use StallSource::Auto;
        assert_eq!(after(Auto, Some(QUIET), false), [(Ebpf, 0), (Psi, 0)]);
        assert_eq!(after(Auto, Some(QUIET), true), [(Ebpf, 0), (Psi, 4000)]);
        assert_eq!(after(Auto, Some(HUNG), false), [(Ebpf, 4000), (Psi, 4000)]);
        assert_eq!(after(Auto, None, false), [(Psi, 4000)]);
    }

    #[test]
    fn a_forced_source_stands_alone() {
        use Source::*;
        use StallSource::Only;
        assert_eq!(after(Only(Psi), Some(QUIET), false), [(Psi, 4000)]);
        assert_eq!(after(Only(Ebpf), Some(HUNG), true), [(Ebpf, 4000)]);
        assert_eq!(after(Only(Ebpf), None, true), []);
    }

    #[test]
    fn a_stall_leaves_the_window_after_ten_seconds() {
        let mut meter = StallMeter::default();
        let mut full_at = |second: u32, stalled| {
            let now = second * SECOND;
            meter.record(StallSource::Auto, now, Some(stalled), false, None);
            meter.stalls()[0].full.0
        };
        assert_eq!(full_at(1, HUNG), 1000);
        assert_eq!(full_at(10, QUIET), 1000);
        assert_eq!(full_at(11, QUIET), 0);
    }
}
