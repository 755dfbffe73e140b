//! Reads and writes the checkpoint topic. Its first partition holds the checkpoints, the claim of the newest daemon,
//! the owners of contested topic names, placement notes, the ages of topics, the schemas of rows, and a pool's settings
//! and snapshot requests.

use std::ops::{ControlFlow, Range};
use std::time::Duration;

use bson::oid::ObjectId;
use futures_util::future::try_join_all;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::message::{BorrowedMessage, OwnedMessage};
use rdkafka::producer::{FutureProducer, FutureRecord};
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};
use tokio::time::Instant;

use super::claims::{CLAIM_KEY, ClaimSearch, checked_to, digest};
use super::records::{
    NOTE_VALUE, POOL_HEADER, REQUEST_PREFIX, TRANSACTIONAL_HEADER, TableBuilder, checkpoint_in, has_header,
};
use crate::failure::{Failure, Result};
use crate::kafka::claim::MAX_TIME_UNCHECKED;
use crate::kafka::client::{
    BackgroundDrop, ClientEvents, Clients, REQUEST_TIMEOUT, SignedIn, explain_error, read_partition,
};
use crate::kafka::cluster::{Claim, ClaimStatus, LatestCheckpoint, View, transaction_still_open};
use crate::state::{Checkpoint, CheckpointTable, PoolSnapshotRequest};

pub const CHECKPOINT_PARTITION: i32 = 0;
/// The key of the settings that all daemons of a pool must share.
pub const POOL_SETTINGS_KEY: &str = "/terms";

pub type TopicConsumer = BackgroundDrop<SignedIn<BaseConsumer<ClientEvents>>>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Isolation {
    Committed,
    Uncommitted,
}

pub struct CheckpointTopic<'a> {
    clients: &'a Clients,
    topic: &'a str,
}

impl<'a> CheckpointTopic<'a> {
    pub fn new(clients: &'a Clients) -> Self {
        Self { clients, topic: &clients.settings.checkpoint_topic }
    }

    /// The offset and value of the last record with this key, which must be a key that is written outside transactions.
    pub fn last_value(&self, key: &str) -> Result<Option<(i64, Vec<u8>)>> {
        let mut last = None;
        self.read_all(&self.reader(Isolation::Uncommitted)?, |record| {
            if record.key() == Some(key.as_bytes()) {
                last = record.payload().map(|value| (record.offset(), value.to_vec()));
            }
        })?;
        Ok(last)
    }

    /// A consumer that reads from the start of the topic, and then waits at the end for more records.
    pub fn tailing_reader(&self) -> Result<SignedIn<BaseConsumer<ClientEvents>>> {
        let mut config = self.reader_config(Isolation::Committed);
        config
            .set("fetch.wait.max.ms", "500")
            .set("enable.partition.eof", "false")
            .set("fetch.queue.backoff.ms", "10");
        let reader = self.clients.create(&config)?;
        self.assign(&reader, Offset::Beginning).map(|()| reader)
    }

    pub fn append_request(&self, request: &PoolSnapshotRequest) -> Result<()> {
        let value = serde_json::to_vec(request).expect("a request has only string keys");
        self.append(&format!("{REQUEST_PREFIX}{}", ObjectId::new()), &value).map(drop)
    }

    pub fn overwrite(&self, checkpoint: &Checkpoint) -> Result<()> {
        self.append(self.clients.settings.stream_name(), &checkpoint.encode()).map(drop)
    }

    pub fn add_notes(&self, keys: &[String]) -> Result<()> {
        self.set(keys, Some(NOTE_VALUE))
    }

    pub fn remove(&self, keys: &[String]) -> Result<()> {
        self.set(keys, None)
    }

    fn set(&self, keys: &[String], payload: Option<&[u8]>) -> Result<()> {
        if keys.is_empty() {
            return Ok(());
        }
        let records =
            keys.iter().map(|key| FutureRecord { payload, ..FutureRecord::to(self.topic).key(key.as_str()) });
        self.write(records).map(drop)
    }

    /// The id is empty for a service that gives none.
    pub fn cluster_id(&self) -> Result<String> {
        let reader = self.reader(Isolation::Uncommitted)?;
        let metadata = reader.fetch_metadata(Some(self.topic), REQUEST_TIMEOUT);
        metadata.map_err(|error| self.cannot_read(&reader, &error))?;
        Ok(reader.client().fetch_cluster_id(REQUEST_TIMEOUT).unwrap_or_default())
    }

    pub fn write_claim(&self) -> Result<Claim> {
        let (token, checked_at) = (ObjectId::new().to_hex(), Instant::now());
        let offset = self.append(CLAIM_KEY, token.as_bytes())?;
        let last_record = Some((offset, digest(token.as_bytes(), None)));
        Ok(Claim { token, checked_to: offset + 1, last_record, checked_at })
    }

    pub fn check_claim(&self, reader: &TopicConsumer, claim: Claim) -> Result<ClaimStatus> {
        let checked_at = Instant::now();
        let (start, end) = self.watermarks(reader)?;
        // After a longer time, an unchanged end may be that of a topic that was made again.
        if end == claim.checked_to && checked_at < claim.checked_at + MAX_TIME_UNCHECKED {
            return Ok(ClaimStatus::Newest(Claim { checked_at, ..claim }));
        }
        let mut search =
            self.find_claims(reader, claim.last_record.map_or(start, |(offset, _)| offset)..end)?;
        // The topic may have been deleted and made again, so that a later claim has a lower offset.
        if claim.last_record.is_some() && search.first_record != claim.last_record {
            search = self.find_claims(reader, start..end)?;
            if search.last_claim.is_none() {
                return Ok(ClaimStatus::Deleted);
            }
        }
        if search.last_claim.is_some_and(|token| token != claim.token.as_bytes()) {
            return Ok(ClaimStatus::Superseded);
        }
        Ok(ClaimStatus::Newest(Claim {
            checked_to: end,
            last_record: search.last_record,
            checked_at,
            ..claim
        }))
    }

    fn find_claims(&self, reader: &TopicConsumer, offsets: Range<i64>) -> Result<ClaimSearch> {
        let mut search = ClaimSearch::default();
        self.read_range(reader, offsets, |record| search.apply(record))?;
        Ok(search)
    }

    fn reader_of(&self, view: View) -> Result<TopicConsumer> {
        if view == View::Visible {
            return self.reader(Isolation::Committed);
        }
        let (_, end) = self.watermarks(&*self.reader(Isolation::Uncommitted)?)?;
        let reader = self.reader(Isolation::Committed)?;
        let deadline = Instant::now() + REQUEST_TIMEOUT;
        while self.watermarks(&reader)?.1 < end {
            if Instant::now() > deadline {
                return Err(transaction_still_open(self.topic));
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(reader)
    }

    pub fn table(&self, view: View) -> Result<CheckpointTable> {
        let reader = &self.reader_of(view)?;
        let mut contents = TableBuilder::default();
        self.read_all(reader, |record| contents.apply(&self.clients.settings, record))?;
        contents.table().cloned()
    }

    /// Reads ever longer ranges of offsets before the end, so that a topic that has not been compacted yet is not read
    /// whole.
    pub fn latest_checkpoint(&self, view: View) -> Result<LatestCheckpoint> {
        let reader = &self.reader_of(view)?;
        let (start, end) = self.watermarks(reader)?;
        let (mut from, mut reach, mut found) = (end, 256_i64, None);
        // Only the records from its `checked_to` on tell whether a checkpoint is late.
        while from > start
            && found.as_ref().is_none_or(|(record, is_late)| *is_late || checked_to(record) < from)
        {
            from = end.saturating_sub(reach).max(start);
            reach = reach.saturating_mul(32);
            found = self.last_checkpoint_in(reader, from..end)?;
        }
        let Some((record, _)) = found else { return Ok(LatestCheckpoint::default()) };
        Ok(LatestCheckpoint {
            checkpoint: checkpoint_in(&self.clients.settings, &record)?,
            transactional: has_header(&record, TRANSACTIONAL_HEADER),
            pooled: has_header(&record, POOL_HEADER),
        })
    }

    /// The stream's last checkpoint that is not late, or else a late one. The flag says whether it is late.
    fn last_checkpoint_in(
        &self,
        reader: &TopicConsumer,
        offsets: Range<i64>,
    ) -> Result<Option<(OwnedMessage, bool)>> {
        let (key, mut claims, mut last) = (self.clients.settings.stream_name(), ClaimSearch::default(), None);
        self.read_range(reader, offsets, |record| {
            claims.apply(record);
            let is_late = claims.is_late(record);
            if record.key() == Some(key.as_bytes()) && !(is_late && last.is_some()) {
                last = Some((record.detach(), is_late));
            }
        })?;
        Ok(last)
    }

    fn assign(&self, reader: &BaseConsumer<ClientEvents>, offset: Offset) -> Result<()> {
        let mut assignment = TopicPartitionList::new();
        let assigned = assignment.add_partition_offset(self.topic, CHECKPOINT_PARTITION, offset);
        assigned.and_then(|()| reader.assign(&assignment)).map_err(|error| self.cannot_read(reader, &error))
    }

    /// Reads up to the end offset that the topic had at the call, as a busy pool keeps moving the end.
    fn read_all(&self, reader: &TopicConsumer, visit: impl FnMut(&BorrowedMessage<'_>)) -> Result<()> {
        let (start, end) = self.watermarks(reader)?;
        self.read_range(reader, start..end, visit)
    }

    /// Reads from `offset` to the present end, and returns that end. The consumer then rests until the next call.
    pub fn read_from(
        &self,
        reader: &TopicConsumer,
        offset: i64,
        visit: impl FnMut(&BorrowedMessage<'_>),
    ) -> Result<i64> {
        let (start, end) = self.watermarks(reader)?;
        // An offset beyond the end is one of a topic that has been deleted since.
        self.read_range(reader, if offset > end { start } else { offset.max(start) }..end, visit)?;
        reader.unassign().map(|()| end).map_err(|error| self.cannot_read(reader, &error))
    }

    fn read_range(
        &self,
        reader: &TopicConsumer,
        offsets: Range<i64>,
        mut visit: impl FnMut(&BorrowedMessage<'_>),
    ) -> Result<()> {
        if offsets.is_empty() {
            return Ok(());
        }
        self.assign(reader, Offset::Offset(offsets.start))?;
        let read = read_partition(reader, |record| {
            if record.offset() < offsets.end {
                visit(record);
            }
            if record.offset() + 1 < offsets.end { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        });
        read.map_err(|error| self.cannot_read(reader, &error))
    }

    pub fn watermarks(&self, reader: &BaseConsumer<ClientEvents>) -> Result<(i64, i64)> {
        reader
            .fetch_watermarks(self.topic, CHECKPOINT_PARTITION, REQUEST_TIMEOUT)
            .map_err(|error| self.cannot_read(reader, &error))
    }

    pub fn reader(&self, isolation: Isolation) -> Result<TopicConsumer> {
        self.clients.create(&self.reader_config(isolation)).map(BackgroundDrop::new)
    }

    fn reader_config(&self, isolation: Isolation) -> ClientConfig {
        let mut config = self.clients.plain();
        config
            .set("group.id", self.clients.settings.pool_name())
            .set("enable.auto.commit", "false")
            .set("enable.partition.eof", "true")
            .set("auto.offset.reset", "earliest")
            .set(
                "isolation.level",
                if isolation == Isolation::Committed { "read_committed" } else { "read_uncommitted" },
            )
            .set("fetch.wait.max.ms", "10")
            .remove("message.max.bytes");
        config
    }

    /// Writes one record outside any transaction, and returns its offset.
    pub fn append(&self, key: &str, value: &[u8]) -> Result<i64> {
        self.write([FutureRecord::to(self.topic).key(key).payload(value)])
    }

    /// Writes keys and values outside any transaction.
    pub fn append_all(&self, records: &[(String, Vec<u8>)]) -> Result<()> {
        self.write(
            records.iter().map(|(key, value)| FutureRecord::to(self.topic).key(&key[..]).payload(&value[..])),
        )
        .map(drop)
    }

    /// Returns the offset of the last record.
    fn write<'r>(&self, records: impl IntoIterator<Item = FutureRecord<'r, str, [u8]>>) -> Result<i64> {
        let mut config = self.clients.plain();
        config
            .set("acks", "all")
            .set("linger.ms", "0")
            .set("message.timeout.ms", REQUEST_TIMEOUT.as_millis().to_string());
        let producer = BackgroundDrop::new(self.clients.create::<FutureProducer<ClientEvents>>(&config)?);
        let send = |record: FutureRecord<'r, _, _>| {
            producer.send(record.partition(CHECKPOINT_PARTITION), REQUEST_TIMEOUT)
        };
        let deliveries =
            tokio::runtime::Handle::current().block_on(try_join_all(records.into_iter().map(send)));
        let action = format!("write to topic {}", self.topic);
        deliveries
            .map(|all| all.last().map_or(0, |delivery| delivery.offset))
            .map_err(|(error, _)| explain_error(&self.clients.settings, &action, &error, None))
    }

    fn cannot_read(&self, reader: &BaseConsumer<ClientEvents>, error: &KafkaError) -> Failure {
        reader.context().explain(&self.clients.settings, &format!("read topic {}", self.topic), error)
    }
}
