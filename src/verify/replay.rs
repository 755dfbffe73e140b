//! Replays the records of one key, and compares the outcome with what MongoDB had at the time of each read.
//!
//! Records come in order of their ids, which rise within one document whichever shards and partitions it passes
//! through. So a repeat follows its original, and only the current document is held.

use std::collections::BTreeSet;

use super::codec::Effect;
use super::content::Content;
use super::finding::Finding;
use super::spill::{Delivery, Reading};
use super::subject::Subject;
use crate::event::{EventId, Timestamp};
use crate::route::{Partitioning, RecordValue};

/// What MongoDB says of one key.
pub struct Facts<'a> {
    pub subject: &'a Subject,
    pub key: &'a [u8],
    /// In order of time. A scan meets a document twice if its shard key changes, or if it starts again.
    pub readings: Vec<Reading>,
    /// The first that the topic ought to have.
    pub first_insert: Option<Timestamp>,
}

/// The document, by the records so far.
enum State {
    Unmentioned,
    Deleted,
    /// It has had updates, but nothing for them to apply to.
    Baseless,
    Known(Content),
    /// A record could not be read or applied, or came out of order.
    Broken,
}

pub struct Replay<'a> {
    facts: &'a Facts<'a>,
    state: State,
    /// The last event or reset that was applied.
    place: Option<EventId>,
    /// The partition and offset at which that event was first delivered.
    first_delivery: Option<(i32, i64)>,
    /// The partitions whose last word is that the document exists.
    holders: BTreeSet<i32>,
    /// One for each reading whose time has been reached.
    findings: Vec<Finding>,
    /// From the first change after the scan began: whether the topic has had the document all along.
    has_stayed: Option<bool>,
}

impl<'a> Replay<'a> {
    pub fn new(facts: &'a Facts<'a>) -> Self {
        Self {
            facts,
            state: State::Unmentioned,
            place: None,
            first_delivery: None,
            holders: BTreeSet::new(),
            findings: Vec::new(),
            has_stayed: None,
        }
    }

    pub fn take(&mut self, &Delivery { id, is_farewell, partition, offset, ref value, .. }: &Delivery) {
        let Subject { route, codec, history, .. } = self.facts.subject;
        // The document may have gone on to a partition that has lost more.
        if matches!(route.plan.partitioning, Partitioning::ByField(_)) && id.ts < history.trimmed_until {
            return;
        }
        self.apply_resets_before(Some(id));
        let is_repeat = self.place == Some(id);
        if !is_repeat {
            self.reach(id.ts);
        }
        if is_farewell {
            self.holders.remove(&partition);
            return;
        }
        let earlier = self.first_delivery.replace((partition, offset));
        if !is_repeat {
            // A copy is always applied, wherever it stands.
            let overtook =
                !id.is_of_snapshot() && earlier.is_some_and(|(there, at)| there == partition && at > offset);
            self.apply(codec.effect(value), overtook);
            self.place = Some(id);
            self.look_ahead();
        }
        if self.exists() {
            self.holders.insert(partition);
        } else {
            self.holders.remove(&partition);
        }
    }

    /// `None` if the scan did not meet the document, and the topic too lacked it at some time since the scan began.
    pub fn finish(mut self) -> Option<Finding> {
        self.apply_resets_before(None);
        while let Some(reading) = self.facts.readings.get(self.findings.len()) {
            self.findings.push(self.judge(reading));
        }
        if !self.facts.readings.is_empty() {
            return self.findings.into_iter().max();
        }
        match self.has_stayed {
            // A change of its shard key can carry it past the scan.
            Some(has_stayed) => (has_stayed && self.exists()).then_some(Finding::Unverifiable),
            None if self.has_another_key() => Some(Finding::Unverifiable),
            None => (self.exists() || self.partitions_left_behind() > 0).then_some(Finding::Extra),
        }
    }

    fn apply(&mut self, effect: Effect, overtook: bool) {
        let is_bare = self.facts.subject.route.plan.value == RecordValue::Document;
        self.state = match (effect, std::mem::replace(&mut self.state, State::Broken)) {
            (Effect::Garble, _) => State::Broken,
            // A consumer of events drops the one that was overtaken. A consumer of documents ends up with it.
            _ if overtook && is_bare => State::Broken,
            (Effect::Put(content), _) => State::Known(content),
            (Effect::Delete, _) => State::Deleted,
            (Effect::Update(_), _) if overtook => State::Broken,
            (Effect::Update(update), State::Known(content)) => {
                content.updated(&update).map_or(State::Broken, State::Known)
            }
            (Effect::Update(_), State::Unmentioned) => State::Baseless,
            (Effect::Update(_), unchanged) => unchanged,
        };
    }

    fn apply_resets_before(&mut self, event: Option<EventId>) {
        let resets = self.facts.subject.history.resets_after(self.place);
        for reset in resets.take_while(|&reset| event.is_none_or(|event| reset < event)) {
            self.reach(reset.ts);
            (self.state, self.place, self.first_delivery) = (State::Unmentioned, Some(reset), None);
            self.holders.clear();
        }
    }

    /// Judges all that was read before a change at `time`.
    fn reach(&mut self, time: Timestamp) {
        let Subject { scanned, history, is_looked_up, .. } = self.facts.subject;
        if time > scanned.began {
            self.has_stayed = Some(self.has_stayed.unwrap_or(true) && self.exists());
        }
        // This change may have displaced the record that was right, or may show already on one side.
        let blurs = history.extent.may_be_compacted || *is_looked_up || scanned.is_inexact;
        while let Some(reading) = self.facts.readings.get(self.findings.len()).filter(|it| it.time < time) {
            let finding = self.judge(reading);
            self.findings.push(if blurs { finding.min(Finding::Unverifiable) } else { finding });
        }
    }

    /// A read on a cluster shows a cross-shard transaction a moment before the time of its events.
    fn look_ahead(&mut self) {
        if let State::Known(content) = &self.state
            && self.facts.subject.is_in_cluster
        {
            for (finding, reading) in self.findings.iter_mut().zip(&self.facts.readings) {
                if *finding != Finding::Matching && content.digest() == reading.digest {
                    *finding = Finding::Matching;
                }
            }
        }
    }

    fn judge(&self, reading: &Reading) -> Finding {
        let Subject { history, has_shard_key_in_key, .. } = self.facts.subject;
        let is_owed = history.is_whole || self.facts.first_insert.is_some_and(|time| time <= reading.time);
        match &self.state {
            State::Known(content) if content.digest() == reading.digest => {
                if self.partitions_left_behind() > 0 { Finding::Extra } else { Finding::Matching }
            }
            State::Known(_) if self.has_another_key() => Finding::Unverifiable,
            State::Known(_) | State::Broken => Finding::Differing,
            State::Baseless if history.extent.may_be_compacted => Finding::Unverifiable,
            State::Deleted if !has_shard_key_in_key => Finding::Missing,
            _ if is_owed => Finding::Missing,
            _ => Finding::Unverifiable,
        }
    }

    fn exists(&self) -> bool {
        !matches!(self.state, State::Unmentioned | State::Deleted)
    }

    /// Those that the document has left, and that ought to have had a tombstone for it.
    fn partitions_left_behind(&self) -> usize {
        let plan = &self.facts.subject.route.plan;
        let gets_farewells = matches!(plan.partitioning, Partitioning::ByField(_))
            && (plan.tombstones || plan.value == RecordValue::Document);
        if gets_farewells { self.holders.len().saturating_sub(self.exists().into()) } else { 0 }
    }

    /// Whether the document may live on under another record key, which no record announces.
    fn has_another_key(&self) -> bool {
        let Facts { subject, key, .. } = self.facts;
        subject.has_shard_key_in_key
            && match (&self.state, &subject.scanned.shard_key) {
                (State::Known(content), Some(pattern)) => !content.has_key(key, pattern.names_with_id()),
                (State::Known(content), None) => !content.has_key(key, [b"_id".as_slice()].into_iter()),
                (state, _) => matches!(state, State::Baseless),
            }
    }
}
