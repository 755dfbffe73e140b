//! One reply of an oplog cursor.

use mongodb::ClusterTime;
use mongodb::raw_batch_cursor::RawBatch;

use super::reply::resume_token;
use crate::event::{Position, Timestamp};
use crate::oplog::{DecodeError, Entry};
use crate::order::{Lineage, Offer, Ration, Run};
use crate::raw::{Document, Value};

const BACKLOG_BYTES: usize = 1 << 20;

/// All the wanted entries from its cursor's previous reply up to `through`.
pub struct Span {
    reply: Held,
    times: Vec<Timestamp>,
    /// Of each entry, within the reply.
    starts: Vec<usize>,
    ends: Vec<usize>,
    pub(super) offer: Offer,
    pub(super) lineage: Lineage,
    /// The member's clock, signed so that others will take it.
    pub(super) clock: Option<ClusterTime>,
    /// For the next reply.
    pub(super) ration: Ration,
}

enum Held {
    Whole(RawBatch),
    Beginning(Vec<u8>),
}

impl Span {
    /// `start` is where the cursor was opened, if this is the reply that has to prove it. `lineage` is the cursor's.
    pub(super) fn new(
        reply: RawBatch,
        start: Option<Position>,
        mut lineage: Lineage,
        ration: Ration,
    ) -> Result<Self, DecodeError> {
        let whole = Document::new(reply.as_raw_document().as_bytes())?;
        let batch = reply.doc_slices().map_err(|_| DecodeError::Field("cursor"))?;
        let (mut times, mut starts, mut ends) = (Vec::new(), Vec::new(), Vec::new());
        for field in Document::new(batch.as_bytes())?.fields() {
            let entry = field?.1.as_document().ok_or(DecodeError::Field("cursor"))?;
            let start = entry.bytes().as_ptr().addr() - whole.bytes().as_ptr().addr();
            times.push(Entry::ts_of(entry)?);
            starts.push(start);
            ends.push(start + entry.bytes().len());
        }
        let clock = whole.get("$clusterTime")?.and_then(Value::as_document);
        let clock = clock.and_then(|clock| bson::deserialize_from_slice(clock.bytes()).ok());

        // The entry that only proves the start is no sign of a backlog, however large it is.
        let first_new = starts.get(usize::from(matches!(start, Some(Position::After { .. }))));
        let bytes = first_new.zip(ends.last()).map_or(0, |(start, end)| end - start);
        let mut offer = Offer {
            through: times.last().copied().max(scanned(&reply)).unwrap_or(Timestamp::ZERO),
            backlog: times.len() >= ration.entries || bytes >= BACKLOG_BYTES,
        };
        let (kept, next_ration) = (ration.keeps(&ends), ration.after(&ends));
        if let Some(last) = kept.min(times.len()).checked_sub(1) {
            let term = Document::new(&whole.bytes()[starts[last]..ends[last]])?.get("t")?;
            lineage.term = term.and_then(Value::as_integer).or(lineage.term);
        }
        let reply = if kept < times.len() {
            times.truncate(kept);
            offer = Offer { through: times[kept - 1], backlog: true };
            Held::Beginning(whole.bytes()[..ends[kept - 1]].to_vec())
        } else {
            Held::Whole(reply)
        };
        Ok(Self { reply, times, starts, ends, offer, lineage, clock, ration: next_ration })
    }

    /// Its cursor has then gone further than it does.
    pub(super) fn is_cut_short(&self) -> bool {
        matches!(self.reply, Held::Beginning(_))
    }

    #[inline]
    pub fn entry(&self, place: usize) -> Result<Document<'_>, DecodeError> {
        Ok(Document::new(&self.held()[self.starts[place]..self.ends[place]])?)
    }

    #[inline]
    fn held(&self) -> &[u8] {
        match &self.reply {
            Held::Whole(reply) => reply.as_raw_document().as_bytes(),
            Held::Beginning(bytes) => bytes,
        }
    }
}

impl Run for Span {
    type Time = Timestamp;

    fn times(&self) -> &[Timestamp] {
        &self.times
    }

    fn bytes(&self) -> usize {
        self.held().len()
    }
}

fn scanned(reply: &RawBatch) -> Option<Timestamp> {
    Entry::ts_of(resume_token(reply.as_raw_document())?.as_document()?).ok()
}
