//! What the brokers hold. All event topics are one log, which orders more than real partitions do.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::Instant;

use super::group::GroupModel;
use crate::code::Code;
use crate::failure::{Failure, Result};
use crate::simulator::link::Reachability;
use crate::simulator::world::{Published, WorldState};
use crate::sink::PlacementNote;
use crate::state::{Checkpoint, CheckpointTable, PoolSnapshotRequest};

const TRANSACTION_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct KafkaModel {
    pub is_down: bool,
    /// It is only a setting of the event topics: the model keeps every record.
    pub is_compacted: bool,
    /// Of the event topics that exist.
    pub partition_counts: BTreeMap<String, i32>,
    pub placement_notes: BTreeSet<PlacementNote>,
    pub group: GroupModel,
    /// It is notified when more of the checkpoint topic can be read.
    pub changed: Arc<Notify>,
    events: Vec<(Published, Option<usize>)>,
    checkpoint_topic: Vec<(TopicRecord, Option<usize>)>,
    /// Each record above names its transaction, if it has one, by its place here.
    transactions: Vec<TransactionState>,
    /// By transactional id.
    producers: BTreeMap<Option<String>, ProducerState>,
    /// No transaction is open in the checkpoint topic before this offset.
    stable: usize,
}

pub enum TopicRecord {
    Checkpoint {
        checkpoint: Box<Checkpoint>,
        transactional: bool,
        pooled: bool,
        /// The token of a daemon that delivers at least once.
        writer: Option<String>,
    },
    Claim(String),
    Request(PoolSnapshotRequest),
    /// The tombstone of the request at this offset.
    RequestRemoved(i64),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum TransactionState {
    Open { since: Instant },
    Committed { at: Instant },
    Aborted,
}

#[derive(Default)]
struct ProducerState {
    epoch: u32,
    /// By the epoch of the producer that began it. There can be several only if a fence was missed.
    open: BTreeMap<u32, usize>,
    /// Producers with an earlier epoch are fenced.
    least_epoch: u32,
}

#[derive(Clone)]
pub struct ProducerId {
    /// The shard of its task.
    pub transactional_id: Option<String>,
    pub epoch: u32,
}

/// The checkpoint topic, read up to an offset.
#[derive(Default)]
pub struct TopicView {
    pub table: CheckpointTable,
    pub transactional: bool,
    pub pooled: bool,
    pub through: usize,
    last_claim: Option<String>,
}

impl KafkaModel {
    pub fn reachability(world: &WorldState) -> Reachability {
        if world.kafka.is_down { Reachability::Silent } else { Reachability::Answers }
    }

    pub fn init_transactions(&mut self, transactional_id: Option<String>, fences: bool) -> ProducerId {
        let producer = self.producers.entry(transactional_id.clone()).or_default();
        producer.epoch += 1;
        let (epoch, open) = (producer.epoch, std::mem::take(&mut producer.open));
        if fences {
            producer.least_epoch = epoch;
        }
        open.into_values().for_each(|transaction| self.end(transaction, TransactionState::Aborted));
        ProducerId { transactional_id, epoch }
    }

    pub fn produce(
        &mut self,
        producer: Option<&ProducerId>,
        events: Vec<Published>,
        records: Vec<TopicRecord>,
    ) -> Result<()> {
        let transaction = producer.map(|producer| self.transaction_of(producer)).transpose()?;
        self.events.extend(events.into_iter().map(|event| (event, transaction)));
        self.checkpoint_topic.extend(records.into_iter().map(|record| (record, transaction)));
        self.find_stable_offset();
        Ok(())
    }

    pub fn end_transaction(&mut self, producer: &ProducerId, commits: bool) -> Result<()> {
        if let Some(transaction) = self.producer(producer)?.open.remove(&producer.epoch) {
            self.end(
                transaction,
                if commits {
                    TransactionState::Committed { at: Instant::now() }
                } else {
                    TransactionState::Aborted
                },
            );
        }
        Ok(())
    }

    /// The coordinator aborts a transaction that has been open for too long, and fences its producer.
    pub fn expire_transactions(&mut self) {
        let is_expired = |&it: &usize| matches!(self.transactions[it], TransactionState::Open { since } if since.elapsed() > TRANSACTION_TIMEOUT);
        let expired = self.producers.iter().filter(|(_, producer)| producer.open.values().any(is_expired));
        for transactional_id in Vec::from_iter(expired.map(|(id, _)| id.clone())) {
            self.init_transactions(transactional_id, true);
        }
    }

    pub fn end_offset(&self) -> usize {
        self.checkpoint_topic.len()
    }

    pub fn stable_offset(&self) -> usize {
        self.stable
    }

    pub fn latest_claim(&self) -> Option<&str> {
        self.checkpoint_topic.iter().rev().find_map(|(record, _)| match record {
            TopicRecord::Claim(token) => Some(token.as_str()),
            _ => None,
        })
    }

    /// Reads on to the first open transaction.
    pub fn read_on(&self, view: &mut TopicView) {
        let mut latest = BTreeMap::new();
        for (offset, (record, transaction)) in
            self.checkpoint_topic[..self.stable].iter().enumerate().skip(view.through)
        {
            match record {
                _ if transaction.is_some_and(|it| self.transactions[it] == TransactionState::Aborted) => {}
                TopicRecord::Checkpoint { writer: writer @ Some(_), .. }
                    if view.last_claim != *writer
                        && (view.table.root.is_some() || latest.contains_key(&None)) => {}
                TopicRecord::Checkpoint { checkpoint, transactional, pooled, .. } => {
                    let shard =
                        checkpoint.task.as_ref().filter(|task| !task.is_root()).map(|task| &task.shard);
                    if shard.is_none() {
                        (view.transactional, view.pooled) = (*transactional, *pooled);
                    }
                    latest.insert(shard, checkpoint);
                }
                TopicRecord::Request(request) => {
                    drop(view.table.requests.insert(offset as i64, request.clone()))
                }
                TopicRecord::RequestRemoved(offset) => drop(view.table.requests.remove(offset)),
                TopicRecord::Claim(token) => view.last_claim = Some(token.clone()),
            }
        }
        for (shard, checkpoint) in latest {
            match shard {
                Some(shard) => drop(view.table.shards.insert(shard.clone(), Checkpoint::clone(checkpoint))),
                None => view.table.root = Some(Checkpoint::clone(checkpoint)),
            }
        }
        view.through = self.stable;
    }

    pub fn read(&self) -> TopicView {
        let mut view = TopicView::default();
        self.read_on(&mut view);
        view
    }

    /// A topic that does not exist yet will have one.
    pub fn partitions(&self, topic: &str) -> i32 {
        self.partition_counts.get(topic).copied().unwrap_or(1)
    }

    /// The committed records of a topic. `None` while a transaction is open in it.
    pub fn settled_records(&self, topic: &str) -> Option<Vec<(i64, Published)>> {
        let settled = self.records_from(topic, 0).into_iter().filter_map(|record| {
            match self.events[record.0 as usize].1.map(|it| self.transactions[it]) {
                Some(TransactionState::Aborted) => None,
                Some(TransactionState::Open { .. }) => Some(None),
                _ => Some(Some(record)),
            }
        });
        settled.collect()
    }

    /// As a `read_uncommitted` consumer finds them, each with its offset.
    pub fn records_from(&self, topic: &str, offset: i64) -> Vec<(i64, Published)> {
        let all = (0..).zip(&self.events).skip(offset as usize);
        all.filter(|(_, (event, _))| event.topic == topic)
            .map(|(at, (event, _))| (at, event.clone()))
            .collect()
    }

    pub fn end_of_events(&self) -> i64 {
        self.events.len() as i64
    }

    /// What a `read_committed` consumer gets, once every transaction has ended.
    pub fn take_committed_events(&mut self) -> Vec<Published> {
        let committed =
            std::mem::take(&mut self.events).into_iter().filter_map(|(event, transaction)| match transaction
                .map(|it| self.transactions[it])
            {
                None => Some(event),
                Some(TransactionState::Committed { at }) => Some(Published { visible_at: at, ..event }),
                Some(_) => None,
            });
        committed.collect()
    }

    fn producer(&mut self, id: &ProducerId) -> Result<&mut ProducerState> {
        let current = self.producers.get_mut(&id.transactional_id).filter(|it| id.epoch >= it.least_epoch);
        current.ok_or_else(|| Failure::transient(Code::ProducerFenced, "the producer is fenced", "wait"))
    }

    fn transaction_of(&mut self, producer: &ProducerId) -> Result<usize> {
        let next = self.transactions.len();
        let transaction = *self.producer(producer)?.open.entry(producer.epoch).or_insert(next);
        if transaction == next {
            self.transactions.push(TransactionState::Open { since: Instant::now() });
        }
        Ok(transaction)
    }

    fn end(&mut self, transaction: usize, state: TransactionState) {
        self.transactions[transaction] = state;
        self.find_stable_offset();
    }

    fn find_stable_offset(&mut self) {
        let is_open =
            |transaction: usize| matches!(self.transactions[transaction], TransactionState::Open { .. });
        let later = self.checkpoint_topic[self.stable..].iter();
        let ended = later.take_while(|(_, transaction)| !transaction.is_some_and(is_open)).count();
        if ended > 0 {
            self.stable += ended;
            self.changed.notify_waiters();
        }
    }
}
