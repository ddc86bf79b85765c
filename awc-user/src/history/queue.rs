//! The records that no database has taken yet, in order. Each lane has room of its own, and one
//! tenant gets half of it at most. What finds no room is counted, and the count becomes a record.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    mem,
    sync::Arc,
    time::UNIX_EPOCH,
};

use serde_json::{Value, json};

use super::{
    Kind, Record,
    record::{millis, rfc3339, since_1970},
};

/// The action of a record that stands for lost ones.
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

/// For each stream: how many records were lost, and when the first and the last were made.
#[derive(Clone, Default)]
pub(super) struct Gaps(BTreeMap<(String, Kind), (u64, u64, u64)>);

impl Gaps {
    pub(super) fn add(&mut self, lost: &Record) {
        // Neither is read by cursor, so there is nobody to tell.
        if !matches!(lost.kind, Kind::Usage | Kind::Operation) {
            let stream = (lost.tenant.clone(), lost.kind);
            let (more, first, last) = stood_for(lost).unwrap_or((1, lost.at, lost.at));
            let (count, from, to) = self.0.entry(stream).or_insert((0, first, last));
            (*count, *from, *to) = (*count + more, first.min(*from), last.max(*to));
        }
    }

    pub(super) fn into_records(self) -> impl Iterator<Item = Record> {
        (self.0.into_iter()).map(|((tenant, kind), (lost, from, to))| {
            let (from, to) = (rfc3339(from), rfc3339(to));
            let message = format!(
                "records lost from {from} to {to}, while the disk was full or too slow: {lost}"
            );
            Record::new(&tenant, kind, GAP, &message)
                .data(json!({"lost": lost, "from": from, "to": to}))
        })
    }
}

/// If the record is itself a gap, what that says.
fn stood_for(record: &Record) -> Option<(u64, u64, u64)> {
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
    /// The first place given out since the start, and the last.
    first: Option<u64>,
    last: u64,
    lanes: [u64; Lane::COUNT],
    tenants: [HashMap<String, u64>; Lane::COUNT],
    pub gaps: Gaps,
}

impl Queue {
    /// The record's place, or the record itself if it would take its lane past `room` bytes.
    pub(super) fn push(&mut self, record: Record, room: u64) -> Result<u64, Box<Record>> {
        let (lane, bytes) = (Lane::of(record.kind) as usize, record.bytes());
        let own = self.tenants[lane].get(&record.tenant).unwrap_or(&0);
        match self.lanes[lane] + bytes <= room && own + bytes <= room / 2 {
            true => Ok(self.append(record)),
            false => Err(record.into()),
        }
    }

    /// Turns the counts of lost records into records. Says whether there were any.
    pub(super) fn close_gaps(&mut self) -> bool {
        let gaps = mem::take(&mut self.gaps).into_records();
        gaps.map(|gap| self.append(gap)).count() > 0
    }

    /// A place that is after every record so far, and before every one to come.
    pub(super) fn mark(&mut self) -> u64 {
        let now = since_1970().as_micros().try_into().unwrap_or(0);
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
            self.lanes[lane] -= bytes;
            match self.tenants[lane].get_mut(&record.tenant) {
                Some(own) if *own > bytes => *own -= bytes,
                _ => drop(self.tenants[lane].remove(&record.tenant)),
            }
            false
        });
    }

    /// Puts an earlier run's records first, and this run's after both them and `stored`, even if
    /// the clock has stepped back since.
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
        self.lanes[lane as usize]
    }

    pub(super) fn fullest_lane_bytes(&self) -> u64 {
        self.lanes.into_iter().max().unwrap_or(0)
    }

    /// Like [`Self::push`], whatever the room.
    pub(super) fn append(&mut self, mut record: Record) -> u64 {
        record.seq = self.mark();
        self.first.get_or_insert(record.seq);
        self.charge(&record);
        self.records.push_back(record.into());
        self.last
    }

    fn charge(&mut self, record: &Record) {
        let (lane, bytes) = (Lane::of(record.kind) as usize, record.bytes());
        self.lanes[lane] += bytes;
        *self.tenants[lane].entry(record.tenant.clone()).or_default() += bytes;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fill(queue: &mut Queue, tenant: &str, kind: Kind) -> usize {
        let record = Record::new(tenant, kind, "a", "");
        (0..1000)
            .take_while(|_| queue.push(record.clone(), 4096).is_ok())
            .count()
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
        assert!(queue.tenants.iter().all(HashMap::is_empty));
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
        assert_eq!(stood_for(&again[0]), Some((3, 1001, 3003)));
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
