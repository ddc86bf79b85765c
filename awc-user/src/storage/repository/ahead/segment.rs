//! Segments: equal lengths of a pack, each ready as soon as its last byte has come.

use std::{collections::VecDeque, ops::Range, sync::Arc};

use bytes::Bytes;
use tokio::sync::SetOnce;

use awc_snapshot::Buffer;

pub(super) const LENGTH: usize = 1 << 20;
pub(super) const SEGMENT_BYTES: u64 = LENGTH as u64;

/// Short or empty if the pack ended or the fetch failed.
pub(super) type Segment = Arc<SetOnce<Bytes>>;

/// The numbers of the segments that `place` touches.
pub(super) fn covering(place: &Range<u64>) -> Range<u64> {
    place.start / SEGMENT_BYTES..place.end.div_ceil(SEGMENT_BYTES)
}

/// The bytes at `place`, from the segments that cover it. It ends early where one of them does.
pub(super) async fn gather(segments: &[Segment], place: &Range<u64>) -> Bytes {
    let mut parts = Vec::new();
    for (number, segment) in covering(place).zip(segments) {
        let bytes = segment.wait().await;
        let within = |at: u64| {
            let at = usize::try_from(at.saturating_sub(number * SEGMENT_BYTES));
            at.map_or(bytes.len(), |at| at.min(bytes.len()))
        };
        parts.push(bytes.slice(within(place.start)..within(place.end)));
        if bytes.len() < LENGTH {
            break;
        }
    }
    match &parts[..] {
        [whole] => whole.clone(),
        _ => parts.concat().into(),
    }
}

/// Dropping it settles every segment with what there is.
pub(super) struct Filling {
    due: VecDeque<Segment>,
    /// With the number of bytes in it.
    next: Option<(Buffer, usize)>,
}

impl Filling {
    pub(super) fn new(due: VecDeque<Segment>) -> Self {
        Self { due, next: None }
    }

    pub(super) fn push(&mut self, mut piece: &[u8]) {
        while !piece.is_empty() {
            let (buffer, filled) = self.next.get_or_insert_with(|| (Buffer::new(LENGTH), 0));
            let (part, rest) = piece.split_at(piece.len().min(LENGTH - *filled));
            buffer[*filled..][..part.len()].copy_from_slice(part);
            (*filled, piece) = (*filled + part.len(), rest);
            if *filled == LENGTH {
                self.settle();
            }
        }
    }

    fn settle(&mut self) {
        let bytes = self
            .next
            .take()
            .map(|(buffer, filled)| buffer.freeze(filled));
        // Nothing else sets it.
        drop((self.due.pop_front()).map(|segment| segment.set(bytes.unwrap_or_default())));
    }
}

impl Drop for Filling {
    fn drop(&mut self) {
        while !self.due.is_empty() {
            self.settle();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_segment_is_ready_when_it_is_full_and_the_rest_when_the_reply_ends() {
        let segments = [(); 3].map(|()| Segment::default());
        let lengths = || segments.each_ref().map(|one| one.get().map(Bytes::len));
        let mut filling = Filling::new(segments.clone().into());
        filling.push(&vec![1; LENGTH - 1]);
        assert_eq!(lengths(), [None; 3]);
        filling.push(&[2, 3, 4]);
        assert_eq!(lengths(), [Some(LENGTH), None, None]);
        drop(filling);
        assert_eq!(lengths(), [Some(LENGTH), Some(2), Some(0)]);
        assert_eq!(segments[1].get().unwrap()[..], [3, 4]);
    }
}
