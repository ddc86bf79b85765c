//! The records that are not in a database yet, in order. Each kind of record belongs to a lane with
//! its own limit in bytes, of which one tenant may use half. Records that do not fit are counted,
//! and the count later becomes a gap record.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    mem,
    sync::Arc,
    time::UNIX_EPOCH,
};

use serde_json::{Value, json};

use super::{Kind, Record, millis, record::since_epoch, rfc3339};

/// The `action` of a gap record, which reports how many records were lost.
pub(crate) const GAP: &str = "gap";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Lane {
    Incidents,
    Changes,
    Usage,
    Refusals,
    Events,
}

impl Lane {
    pub(super) const COUNT: usize = 5;

    pub(super) fn of(kind: Kind) -> Self {
        match kind {
            Kind::Incident | Kind::Containment | Kind::Intervention => Self::Incidents,
            Kind::Change => Self::Changes,
            Kind::Usage => Self::Usage,
            Kind::Refusal => Self::Refusals,
            _ => Self::Events,
        }
    }
}

/// For each stream: how many records were lost, and the times of the first and the last of them.
#[derive(Clone, Default)]
pub(super) struct Gaps(BTreeMap<(String, Kind), (u64, u64, u64)>);

impl Gaps {
    pub(super) fn add(&mut self, lost: &Record) {
        // These two kinds are not read by cursor, so nobody would see a gap record.
        if !matches!(lost.kind, Kind::Usage | Kind::Operation) {
            let stream = (lost.tenant.clone(), lost.kind);
            let (more, first, last) = parse_gap(lost).unwrap_or((1, lost.at, lost.at));
            let (count, from, to) = self.0.entry(stream).or_insert((0, first, last));
            (*count, *from, *to) = (*count + more, first.min(*from), last.max(*to));
        }
    }

    pub(super) fn into_records(self) -> impl Iterator<Item = Record> {
        let streams = self.0.into_iter();
        streams.map(|((tenant, kind), (lost, from, to))| {
            let (from, to) = (rfc3339(from), rfc3339(to));
            let cause = "while the disk was full or too slow";
            let message = format!("records lost from {from} to {to}, {cause}: {lost}");
            let data = json!({"lost": lost, "from": from, "to": to});
            Record::new(&tenant, kind, GAP, &message).data(data)
        })
    }
}

/// Returns the count and the first and last times that a gap record reports.
fn parse_gap(record: &Record) -> Option<(u64, u64, u64)> {
    let data = (record.action == GAP).then_some(&record.data)?;
    let data: Value = serde_json::from_str(data).ok()?;
    let time = |key: &str| {
        let at = humantime::parse_rfc3339(data[key].as_str()?).ok()?;
        Some(millis(at.duration_since(UNIX_EPOCH).ok()?))
    };
    Some((data["lost"].as_u64()?, time("from")?, time("to")?))
}

#[derive(Default)]
pub(super) struct Queue {
    records: VecDeque<Arc<Record>>,
    /// The sequence number of the first record that was queued in this run of the daemon.
    first: Option<u64>,
    /// The highest sequence number so far.
    last: u64,
    lane_bytes: [u64; Lane::COUNT],
    tenant_bytes: [HashMap<String, u64>; Lane::COUNT],
    pub gaps: Gaps,
}

impl Queue {
    /// Returns the record's sequence number, or the record if it does not fit. A lane holds `room`.
    pub(super) fn push(&mut self, record: Record, room: u64) -> Result<u64, Box<Record>> {
        let (lane, bytes) = (Lane::of(record.kind) as usize, record.bytes());
        let own = self.tenant_bytes[lane].get(&record.tenant).unwrap_or(&0);
        match self.lane_bytes[lane] + bytes <= room && own + bytes <= room / 2 {
            true => Ok(self.append(record)),
            false => Err(record.into()),
        }
    }

    /// Queues a gap record for each stream that lost records. Returns whether there were any.
    pub(super) fn queue_gaps(&mut self) -> bool {
        let gaps = mem::take(&mut self.gaps).into_records();
        gaps.map(|gap| self.append(gap)).count() > 0
    }

    /// Returns a sequence number above that of every record so far, and below every one to come.
    pub(super) fn next_seq(&mut self) -> u64 {
        let now = since_epoch().as_micros().try_into().unwrap_or(0);
        self.last = (self.last + 1).max(now);
        self.last
    }

    pub(super) fn after(&self, seq: u64) -> impl Iterator<Item = &Arc<Record>> {
        let start = self.records.partition_point(|record| record.seq <= seq);
        self.records.range(start..)
    }

    pub(super) fn remove(&mut self, mut is_done: impl FnMut(&Record) -> bool) {
        self.records.retain(|record| {
            if !is_done(record) {
                return true;
            }
            let (lane, bytes) = (Lane::of(record.kind) as usize, record.bytes());
            self.lane_bytes[lane] -= bytes;
            match self.tenant_bytes[lane].get_mut(&record.tenant) {
                Some(own) if *own > bytes => *own -= bytes,
                _ => drop(self.tenant_bytes[lane].remove(&record.tenant)),
            }
            false
        });
    }

    /// Puts an earlier run's records at the front. If the clock has stepped back, renumbers this
    /// run's records to follow both those and `stored`, the last number in a database.
    pub(super) fn restore(&mut self, earlier: Vec<Record>, stored: u64) {
        let floor = earlier.last().map_or(0, |last| last.seq).max(stored);
        self.last = self.last.max(floor);
        if let Some(first) = self.first.take_if(|first| *first <= floor) {
            let own: Vec<_> = self.after(first - 1).cloned().collect();
            self.remove(|record| record.seq >= first);
            for record in own {
                self.append(Arc::unwrap_or_clone(record));
            }
        }
        for record in earlier.into_iter().rev() {
            self.charge(&record);
            self.records.push_front(record.into());
        }
    }

    pub(super) fn bytes(&self, lane: Lane) -> u64 {
        self.lane_bytes[lane as usize]
    }

    pub(super) fn fullest_lane_bytes(&self) -> u64 {
        self.lane_bytes.into_iter().max().unwrap_or(0)
    }

    /// Queues the record even if its lane is full.
    pub(super) fn append(&mut self, mut record: Record) -> u64 {
        record.seq = self.next_seq();
        self.first.get_or_insert(record.seq);
        self.charge(&record);
        self.records.push_back(record.into());
        self.last
    }

    fn charge(&mut self, record: &Record) {
        let (lane, bytes) = (Lane::of(record.kind) as usize, record.bytes());
        self.lane_bytes[lane] += bytes;
        let own = self.tenant_bytes[lane].entry(record.tenant.clone());
        *own.or_default() += bytes;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fill(queue: &mut Queue, tenant: &str, kind: Kind) -> usize {
        let record = Record::new(tenant, kind, "a", "");
        let fits = |_: &u32| queue.push(record.clone(), 4096).is_ok();
        (0..1000).take_while(fits).count()
    }

    #[test]
    fn a_flood_leaves_room_for_other_tenants_and_other_lanes() {
        let mut queue = Queue::default();
        let share = fill(&mut queue, "one", Kind::Refusal);
        assert_eq!(share, 2048 / 134);
        assert_eq!(fill(&mut queue, "two", Kind::Refusal), share);
        assert_eq!(fill(&mut queue, "six", Kind::Refusal), 0);
        assert_eq!(fill(&mut queue, "one", Kind::Change), share);
        queue.remove(|_| true);
        assert_eq!(queue.fullest_lane_bytes(), 0);
        assert!(queue.tenant_bytes.iter().all(HashMap::is_empty));
    }

    #[test]
    fn a_gap_that_is_lost_in_turn_keeps_its_count_and_its_times() {
        let lose = |records: Vec<Record>| {
            let mut gaps = Gaps::default();
            records.iter().for_each(|record| gaps.add(record));
            Vec::from_iter(gaps.into_records())
        };
        let at = |at| Record {
            at,
            ..Record::new("one", Kind::Change, "a", "")
        };
        let again = lose([lose(vec![at(1001), at(2000)]), vec![at(3003)]].concat());
        assert_eq!(parse_gap(&again[0]), Some((3, 1001, 3003)));
    }

    #[test]
    fn order_survives_a_clock_that_stepped_back_between_runs() {
        let mut queue = Queue::default();
        let record = |action| Record::new("t", Kind::Change, action, "");
        let ahead = queue.push(record("later"), 4096).unwrap() + 3_600_000_000;
        let earlier = Record {
            seq: ahead,
            ..record("earlier")
        };
        queue.restore(vec![earlier], ahead - 5);
        queue.push(record("last"), 4096).unwrap();
        let actions = |seq| Vec::from_iter(queue.after(seq).map(|record| &*record.action));
        assert_eq!(actions(0), ["earlier", "later", "last"]);
        assert_eq!(actions(ahead), ["later", "last"]);
    }
}
