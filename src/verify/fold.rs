//! Folds the records of one key into a document, and compares that with what MongoDB had at the time of each read.
//!
//! Records come in order of their ids, which rise within one document whichever shards and partitions it passes
//! through. So a duplicate directly follows its original, and only the current document need be held.

use std::collections::BTreeMap;

use super::codec::Effect;
use super::content::Content;
use super::finding::{Finding, LiveCopy, Verdict};
use super::spill::{DocumentRead, Overwritten, TopicRecord};
use super::target::Target;
use crate::event::{EventId, Timestamp};
use crate::route::{Partitioning, RecordValue};

/// What is known of one key, apart from its own records.
pub struct KeyFacts<'a> {
    pub target: &'a Target,
    pub key: &'a [u8],
    /// The reads in order of time. A scan meets a document twice if its shard key changes, or if the scan starts again.
    pub reads: Vec<DocumentRead>,
    /// The time of the first insert that the topic ought to have.
    pub first_insert: Option<Timestamp>,
    pub overwritten: Vec<Overwritten>,
}

/// The document, by the records so far.
enum State {
    NoRecords,
    Deleted,
    /// The document has had updates, but no record that they could apply to.
    UpdatesOnly,
    Known(Content),
    /// A record could not be read or applied, or came out of order.
    Broken,
}

pub struct Fold<'a> {
    facts: &'a KeyFacts<'a>,
    /// The partition, for a broadcast.
    only_partition: Option<i32>,
    state: State,
    /// The last event or reset that was applied.
    last_applied: Option<EventId>,
    /// The partition and offset at which that event was first delivered.
    first_record: Option<(i32, i64)>,
    /// Where the last record says that the document exists, and whether that record does not name its stream.
    live: BTreeMap<LiveCopy, bool>,
    /// One for each read whose time has been reached.
    verdicts: Vec<Verdict>,
    /// Whether the topic has had the document ever since the scan began. `None` until the first change after that.
    has_stayed: Option<bool>,
}

impl<'a> Fold<'a> {
    pub fn new(facts: &'a KeyFacts<'a>, only_partition: Option<i32>) -> Self {
        Self {
            facts,
            state: State::NoRecords,
            last_applied: None,
            first_record: None,
            only_partition,
            live: BTreeMap::new(),
            verdicts: Vec::new(),
            has_stayed: None,
        }
    }

    pub fn take(
        &mut self,
        &TopicRecord {
            id,
            is_old_partition_tombstone,
            partition,
            offset,
            is_unnamed,
            ref other_key,
            ref value,
            ..
        }: &TopicRecord,
    ) {
        let Target { route, codec, history, .. } = self.facts.target;
        // The document may have moved on to a partition from which retention has deleted more, so older records could
        // mislead.
        if matches!(route.plan.partitioning, Partitioning::ByField(_)) && id.ts < history.trimmed_until {
            return;
        }
        self.apply_resets_before(Some(id));
        let is_repeat = self.last_applied == Some(id);
        if !is_repeat {
            self.judge_reads_before(id.ts);
        }
        let (copy, effect) = (LiveCopy { partition, other_key: other_key.clone() }, codec.effect(value));
        // A sweep deletes a key partition by partition, and the document may live on in another.
        let is_one_copy =
            id.is_of_sweep() && matches!(effect, Effect::Delete) && self.live.keys().any(|it| *it != copy);
        if is_old_partition_tombstone || is_one_copy {
            self.live.remove(&copy);
            return;
        }
        let earlier = self.first_record.replace((partition, offset));
        if !is_repeat {
            // A consumer always applies a snapshot event, so such an event cannot be out of order.
            let overtook =
                !id.is_of_snapshot() && earlier.is_some_and(|(there, at)| there == partition && at > offset);
            self.apply(effect, overtook);
            self.last_applied = Some(id);
            self.look_ahead();
        }
        if self.exists() && self.overwritten().all(|it| it.copy != copy) {
            self.live.insert(copy, is_unnamed);
        } else {
            self.live.remove(&copy);
        }
    }

    /// `None` if the scan did not meet the document, and the topic too lacked it at some time since the scan began.
    pub fn finish(mut self) -> Option<Verdict> {
        self.apply_resets_before(None);
        while let Some(read) = self.facts.reads.get(self.verdicts.len()) {
            self.verdicts.push(self.judge(read));
        }
        if !self.facts.reads.is_empty() {
            return self.verdicts.into_iter().max_by_key(|verdict| verdict.finding);
        }
        let unverifiable = || Verdict {
            finding: Finding::Unverifiable,
            partitions: self.live.keys().map(|copy| copy.partition).collect(),
            extra: Vec::new(),
        };
        match self.has_stayed {
            // A change of the shard key can move a document into a range that the scan has already read.
            Some(has_stayed) => (has_stayed && self.exists()).then(unverifiable),
            None if self.has_another_key() => Some(unverifiable()),
            None if !self.exists() && !self.shows_old_partitions() => None,
            None => match self.own_copies(|_| true) {
                extra if extra.is_empty() => (!self.live.is_empty()).then(unverifiable),
                extra => Some(Verdict { finding: Finding::Extra, partitions: Vec::new(), extra }),
            },
        }
    }

    fn apply(&mut self, effect: Effect, overtook: bool) {
        let is_bare = self.facts.target.route.plan.value == RecordValue::Document;
        self.state = match (effect, std::mem::replace(&mut self.state, State::Broken)) {
            (Effect::Unreadable, _) => State::Broken,
            // A consumer of events drops an event that was overtaken, by its id. A consumer of bare documents has no
            // id, and ends up with the stale document.
            _ if overtook && is_bare => State::Broken,
            (Effect::Put(content), _) => State::Known(content),
            (Effect::Delete, _) => State::Deleted,
            (Effect::Update(_), _) if overtook => State::Broken,
            (Effect::Update(update), State::Known(content)) => {
                content.updated(&update).map_or(State::Broken, State::Known)
            }
            (Effect::Update(_), State::NoRecords) => State::UpdatesOnly,
            (Effect::Update(_), unchanged) => unchanged,
        };
    }

    fn apply_resets_before(&mut self, event: Option<EventId>) {
        let history = &self.facts.target.history;
        // Compaction keeps the documents' records in spite of a drop, so there only a delete counts.
        let resets = history.resets_after(self.last_applied).filter(|_| !history.retention.may_be_compacted);
        for reset in resets.take_while(|&reset| event.is_none_or(|event| reset < event)) {
            self.judge_reads_before(reset.ts);
            (self.state, self.last_applied, self.first_record) = (State::NoRecords, Some(reset), None);
            self.live.clear();
        }
    }

    /// Judges every read that was made before a change at `time`.
    fn judge_reads_before(&mut self, time: Timestamp) {
        let Target { scanned, history, is_looked_up, .. } = self.facts.target;
        if time > scanned.began {
            self.has_stayed = Some(self.has_stayed.unwrap_or(true) && self.exists());
        }
        // A mismatch proves nothing if compaction may have replaced the right record with this change, or if a lookup
        // or an inexact scan may already show this change.
        let is_uncertain = history.retention.may_be_compacted || *is_looked_up || scanned.is_inexact;
        while let Some(read) = self.facts.reads.get(self.verdicts.len()).filter(|it| it.time < time) {
            let mut verdict = self.judge(read);
            if is_uncertain && verdict.finding > Finding::Unverifiable {
                verdict = self.verdict(Finding::Unverifiable, read, Vec::new());
            }
            self.verdicts.push(verdict);
        }
    }

    /// A read on a cluster shows a cross-shard transaction a moment before the time of its events.
    fn look_ahead(&mut self) {
        if let State::Known(content) = &self.state
            && self.facts.target.is_in_cluster
        {
            for (verdict, read) in self.verdicts.iter_mut().zip(&self.facts.reads) {
                if verdict.finding != Finding::Matching && content.digest() == read.digest {
                    verdict.finding = Finding::Matching;
                }
            }
        }
    }

    fn judge(&self, read: &DocumentRead) -> Verdict {
        let home = self.home(read).filter(|_| self.shows_old_partitions());
        let extra =
            self.own_copies(|copy| !copy.other_key.is_empty() || home.is_some_and(|it| it != copy.partition));
        let of_copies = if extra.is_empty() { Finding::Matching } else { Finding::Extra };
        // Two collections cannot both have their document under one key, and a repair would only take it from the other.
        let of_others = match self.overwritten().find(|it| Some(it.copy.partition) == self.home(read)) {
            Some(Overwritten { is_deleted: true, .. }) => Finding::Missing,
            Some(_) => Finding::Unverifiable,
            None => Finding::Matching,
        };
        self.verdict(self.judge_content(read).max(of_copies).max(of_others), read, extra)
    }

    /// The copies that consumers have lost to another writer's record.
    fn overwritten(&self) -> impl Iterator<Item = &Overwritten> {
        let KeyFacts { target: Target { route, history, .. }, overwritten, .. } = self.facts;
        overwritten.iter().filter(|_| !route.can_share_keys(history.retention.may_be_compacted))
    }

    fn verdict(&self, finding: Finding, read: &DocumentRead, extra: Vec<LiveCopy>) -> Verdict {
        let partitions = Vec::from_iter(self.home(read).filter(|_| finding != Finding::Extra));
        Verdict { finding, partitions, extra }
    }

    /// The partition where the document belongs. `None` if there is no topic.
    fn home(&self, read: &DocumentRead) -> Option<i32> {
        let partitions = Some(self.facts.target.history.retention.partitions).filter(|&count| count > 0)?;
        self.only_partition.or(read.placed_by.map(|hash| hash.partition(partitions)))
    }

    fn judge_content(&self, read: &DocumentRead) -> Finding {
        let Target { history, has_shard_key_in_key, .. } = self.facts.target;
        let is_expected =
            history.is_complete || self.facts.first_insert.is_some_and(|time| time <= read.time);
        match &self.state {
            State::Known(content) if content.digest() == read.digest => Finding::Matching,
            State::Known(_) if self.has_another_key() => Finding::Unverifiable,
            State::Known(_) | State::Broken => Finding::Differing,
            State::UpdatesOnly if history.retention.may_be_compacted => Finding::Unverifiable,
            State::Deleted if !has_shard_key_in_key => Finding::Missing,
            _ if is_expected => Finding::Missing,
            _ => Finding::Unverifiable,
        }
    }

    fn exists(&self) -> bool {
        !matches!(self.state, State::NoRecords | State::Deleted)
    }

    /// Without tombstones, a partition that a document leaves by a change of its field gets that change, and no more.
    fn shows_old_partitions(&self) -> bool {
        let route = &self.facts.target.route;
        route.has_tombstones() || !matches!(route.plan.partitioning, Partitioning::ByField(_))
    }

    /// The live copies that are wanted, unless another stream may have written them.
    fn own_copies(&self, is_wanted: impl Fn(&LiveCopy) -> bool) -> Vec<LiveCopy> {
        let own =
            self.live.iter().filter(|&(_, &is_unnamed)| !(is_unnamed && self.facts.target.may_share_unnamed));
        own.map(|(copy, _)| copy.clone()).filter(is_wanted).collect()
    }

    /// Whether the document may live on under another record key, which no record announces.
    fn has_another_key(&self) -> bool {
        let KeyFacts { target, key, .. } = self.facts;
        target.has_shard_key_in_key
            && match (&self.state, &target.scanned.shard_key) {
                (State::Known(content), Some(pattern)) => !content.has_key(key, pattern.names_with_id()),
                (State::Known(content), None) => !content.has_key(key, [b"_id".as_slice()].into_iter()),
                (state, _) => matches!(state, State::UpdatesOnly),
            }
    }
}
