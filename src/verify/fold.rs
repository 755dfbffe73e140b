//! Replays the records of one key, and compares the outcome with what MongoDB had at the time of each read.
//!
//! Records come in order of their ids, which rise within one document whichever shards and partitions it passes
//! through. So a repeat follows its original, and only the current document is held.

use std::collections::BTreeSet;

use super::codec::Effect;
use super::content::Content;
use super::finding::Finding;
use super::spill::{DocumentRead, TopicRecord};
use super::target::Target;
use crate::event::{EventId, Timestamp};
use crate::route::{Partitioning, RecordValue};

/// What MongoDB says of one key.
pub struct SourceFacts<'a> {
    pub target: &'a Target,
    pub key: &'a [u8],
    /// In order of time. A scan meets a document twice if its shard key changes, or if it starts again.
    pub reads: Vec<DocumentRead>,
    /// The first that the topic ought to have.
    pub first_insert: Option<Timestamp>,
}

/// The document, by the records so far.
enum State {
    NoRecords,
    Deleted,
    /// It has had updates, but nothing for them to apply to.
    UpdatesOnly,
    Known(Content),
    /// A record could not be read or applied, or came out of order.
    Broken,
}

pub struct Fold<'a> {
    facts: &'a SourceFacts<'a>,
    state: State,
    /// The last event or reset that was applied.
    last_applied: Option<EventId>,
    /// The partition and offset at which that event was first delivered.
    first_record: Option<(i32, i64)>,
    /// The partitions whose last word is that the document exists.
    live_partitions: BTreeSet<i32>,
    /// One for each reading whose time has been reached.
    findings: Vec<Finding>,
    /// From the first change after the scan began: whether the topic has had the document all along.
    has_stayed: Option<bool>,
}

impl<'a> Fold<'a> {
    pub fn new(facts: &'a SourceFacts<'a>) -> Self {
        Self {
            facts,
            state: State::NoRecords,
            last_applied: None,
            first_record: None,
            live_partitions: BTreeSet::new(),
            findings: Vec::new(),
            has_stayed: None,
        }
    }

    pub fn take(
        &mut self,
        &TopicRecord { id, is_old_partition_tombstone, partition, offset, ref value, .. }: &TopicRecord,
    ) {
        let Target { route, codec, history, .. } = self.facts.target;
        // The document may have gone on to a partition that has lost more.
        if matches!(route.plan.partitioning, Partitioning::ByField(_)) && id.ts < history.trimmed_until {
            return;
        }
        self.apply_resets_before(Some(id));
        let is_repeat = self.last_applied == Some(id);
        if !is_repeat {
            self.judge_reads_before(id.ts);
        }
        if is_old_partition_tombstone {
            self.live_partitions.remove(&partition);
            return;
        }
        let earlier = self.first_record.replace((partition, offset));
        if !is_repeat {
            // A copy is always applied, wherever it stands.
            let overtook =
                !id.is_of_snapshot() && earlier.is_some_and(|(there, at)| there == partition && at > offset);
            self.apply(codec.effect(value), overtook);
            self.last_applied = Some(id);
            self.look_ahead();
        }
        if self.exists() {
            self.live_partitions.insert(partition);
        } else {
            self.live_partitions.remove(&partition);
        }
    }

    /// `None` if the scan did not meet the document, and the topic too lacked it at some time since the scan began.
    pub fn finish(mut self) -> Option<Finding> {
        self.apply_resets_before(None);
        while let Some(read) = self.facts.reads.get(self.findings.len()) {
            self.findings.push(self.judge(read));
        }
        if !self.facts.reads.is_empty() {
            return self.findings.into_iter().max();
        }
        match self.has_stayed {
            // A change of its shard key can carry it past the scan.
            Some(has_stayed) => (has_stayed && self.exists()).then_some(Finding::Unverifiable),
            None if self.has_another_key() => Some(Finding::Unverifiable),
            None => (self.exists() || self.stale_partitions() > 0).then_some(Finding::Extra),
        }
    }

    fn apply(&mut self, effect: Effect, overtook: bool) {
        let is_bare = self.facts.target.route.plan.value == RecordValue::Document;
        self.state = match (effect, std::mem::replace(&mut self.state, State::Broken)) {
            (Effect::Unreadable, _) => State::Broken,
            // A consumer of events drops the one that was overtaken. A consumer of documents ends up with it.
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
        let resets = self.facts.target.history.resets_after(self.last_applied);
        for reset in resets.take_while(|&reset| event.is_none_or(|event| reset < event)) {
            self.judge_reads_before(reset.ts);
            (self.state, self.last_applied, self.first_record) = (State::NoRecords, Some(reset), None);
            self.live_partitions.clear();
        }
    }

    /// Judges all that was read before a change at `time`.
    fn judge_reads_before(&mut self, time: Timestamp) {
        let Target { scanned, history, is_looked_up, .. } = self.facts.target;
        if time > scanned.began {
            self.has_stayed = Some(self.has_stayed.unwrap_or(true) && self.exists());
        }
        // This change may have displaced the record that was right, or may show already on one side.
        let is_uncertain = history.retention.may_be_compacted || *is_looked_up || scanned.is_inexact;
        while let Some(read) = self.facts.reads.get(self.findings.len()).filter(|it| it.time < time) {
            let finding = self.judge(read);
            self.findings.push(if is_uncertain { finding.min(Finding::Unverifiable) } else { finding });
        }
    }

    /// A read on a cluster shows a cross-shard transaction a moment before the time of its events.
    fn look_ahead(&mut self) {
        if let State::Known(content) = &self.state
            && self.facts.target.is_in_cluster
        {
            for (finding, read) in self.findings.iter_mut().zip(&self.facts.reads) {
                if *finding != Finding::Matching && content.digest() == read.digest {
                    *finding = Finding::Matching;
                }
            }
        }
    }

    fn judge(&self, read: &DocumentRead) -> Finding {
        let Target { history, has_shard_key_in_key, .. } = self.facts.target;
        let is_expected =
            history.is_complete || self.facts.first_insert.is_some_and(|time| time <= read.time);
        match &self.state {
            State::Known(content) if content.digest() == read.digest => {
                if self.stale_partitions() > 0 {
                    Finding::Extra
                } else {
                    Finding::Matching
                }
            }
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

    /// Those that the document has left, and that ought to have had a tombstone for it.
    fn stale_partitions(&self) -> usize {
        let plan = &self.facts.target.route.plan;
        let gets_tombstones = matches!(plan.partitioning, Partitioning::ByField(_))
            && (plan.tombstones || plan.value == RecordValue::Document);
        if gets_tombstones { self.live_partitions.len().saturating_sub(self.exists().into()) } else { 0 }
    }

    /// Whether the document may live on under another record key, which no record announces.
    fn has_another_key(&self) -> bool {
        let SourceFacts { target, key, .. } = self.facts;
        target.has_shard_key_in_key
            && match (&self.state, &target.scanned.shard_key) {
                (State::Known(content), Some(pattern)) => !content.has_key(key, pattern.names_with_id()),
                (State::Known(content), None) => !content.has_key(key, [b"_id".as_slice()].into_iter()),
                (state, _) => matches!(state, State::UpdatesOnly),
            }
    }
}
