//! The checkpoint topic as a daemon of a pool sees it: read from its start, and then followed.
//!
//! Invariant: the table holds exactly the committed records before `next_offset`. One thread applies the records in
//! order, and nothing is stored locally, so a daemon that restarts builds the same table again.

use std::sync::Arc;
use std::time::Duration;

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::{Message, Offset};
use tokio::sync::watch;

use super::records::TableBuilder;
use super::topic::{CheckpointTopic, Isolation, POOL_SETTINGS_KEY, TopicConsumer};
use crate::code::Code;
use crate::config::PoolSettings;
use crate::failure::{Failure, Result};
use crate::kafka::client::{ClientEvents, Clients, Polled, REQUEST_TIMEOUT, Retry, poll, renew_password};
use crate::kafka::cluster::TableWatcher;
use crate::runtime::blocking;
use crate::state::CheckpointTable;

/// A transaction marker moves the consumer's position but is never delivered, so it is noticed only when a poll times
/// out.
const POLL_TIME: Duration = Duration::from_millis(25);

#[derive(Clone)]
pub struct CheckpointWatcher {
    clients: Clients,
    view: watch::Receiver<WatchedTable>,
    /// Only a `read_uncommitted` consumer can tell where the topic ends while a transaction is open.
    uncommitted: Arc<TopicConsumer>,
}

#[derive(Default)]
struct WatchedTable {
    contents: TableBuilder,
    /// The offset of the next record.
    next_offset: i64,
    /// Why this daemon cannot stay in the pool.
    end: Option<Failure>,
}

impl CheckpointWatcher {
    /// This daemon's `pool_settings` match the record at `settings_offset`. Any later record of settings must match
    /// them too, or the daemon leaves the pool.
    pub fn start(clients: &Clients, pool_settings: PoolSettings, settings_offset: i64) -> Result<Self> {
        let topic = CheckpointTopic::new(clients);
        let (reader, uncommitted) =
            (topic.tailing_reader()?, Arc::new(topic.reader(Isolation::Uncommitted)?));
        let (_, visible_end) = topic.watermarks(&reader)?;
        let (sender, view) = watch::channel(WatchedTable::default());
        let settings = Arc::clone(&clients.settings);
        std::thread::spawn(move || {
            while !sender.is_closed() {
                match poll(&reader, POLL_TIME, Retry::Always(&settings)) {
                    Ok(Polled::Record(record)) => sender.send_modify(|view| {
                        if record.offset() < view.next_offset {
                            view.end = Some(topic_deleted(&settings.checkpoint_topic));
                        } else if record.key() == Some(POOL_SETTINGS_KEY.as_bytes())
                            && record.offset() > settings_offset
                        {
                            view.end = view
                                .end
                                .take()
                                .or(pool_settings.check_against(record.payload().unwrap_or_default()).err());
                        }
                        view.contents.apply(&settings, &record);
                        view.next_offset = record.offset() + 1;
                    }),
                    // librdkafka keeps trying, and a task that waits for the table reports the delay.
                    Ok(Polled::EndOfPartition(_) | Polled::Ignored | Polled::Retrying(_)) | Err(_) => {}
                    Ok(Polled::TimedOut) => {
                        let position = position(&reader);
                        if position > sender.borrow().next_offset {
                            sender.send_modify(|view| view.next_offset = position);
                        }
                    }
                }
            }
        });
        let watcher = Self { clients: clients.clone(), view, uncommitted };
        tokio::runtime::Handle::current().block_on(watcher.read_through(visible_end))?;
        Ok(watcher)
    }

    /// The keys of the snapshot requests that no task will read again.
    pub fn served_requests(&self) -> Vec<String> {
        self.view.borrow().contents.served_requests()
    }

    /// Waits until the table has every record before `end`. The timeout applies to each record, so the topic may be of
    /// any length.
    async fn read_through(&self, end: i64) -> Result<()> {
        let mut view = self.view.clone();
        while view.borrow_and_update().next_offset < end {
            tokio::time::timeout(REQUEST_TIMEOUT, view.changed())
                .await
                .ok()
                .and_then(Result::ok)
                .ok_or_else(|| {
                    let cause = format!("topic {} is not being read", self.clients.settings.checkpoint_topic);
                    Failure::transient(
                        Code::CheckpointTopicStalled,
                        cause,
                        "check the brokers, and that an ACL allows Read on it",
                    )
                })?;
        }
        Ok(())
    }

    async fn end(&self) -> Result<i64> {
        let (watcher, read) = (self.clone(), self.view.borrow().next_offset);
        let asked = blocking(move || {
            // This consumer is never polled, so it cannot tell a failed authentication from another error.
            let watermarks = CheckpointTopic::new(&watcher.clients).watermarks(&watcher.uncommitted);
            watermarks
                .inspect_err(|_| renew_password(&watcher.clients.settings, watcher.uncommitted.client()))
        });
        match asked.await? {
            (_, end) if end < read => Err(topic_deleted(&self.clients.settings.checkpoint_topic)),
            (_, end) => Ok(end),
        }
    }

    async fn wait_for_view(&self, mut holds: impl FnMut(&WatchedTable) -> bool) -> Result<()> {
        let mut view = self.view.clone();
        let found = view.wait_for(|view| view.end.is_some() || holds(view)).await;
        found.expect("its thread runs while there is a watcher").table().map(drop)
    }
}

impl TableWatcher for CheckpointWatcher {
    fn look<T>(&self, at: impl FnOnce(&CheckpointTable) -> T) -> Result<T> {
        self.view.borrow().table().map(at)
    }

    async fn wait_for(&self, mut holds: impl FnMut(&CheckpointTable) -> bool) -> Result<()> {
        self.wait_for_view(|view| holds(&view.contents.table)).await
    }

    async fn catch_up(&self) -> Result<()> {
        let end = self.end().await?;
        self.wait_for_view(|view| view.next_offset >= end).await
    }
}

impl WatchedTable {
    fn table(&self) -> Result<&CheckpointTable> {
        self.end.clone().map_or_else(|| self.contents.table(), Err)
    }
}

fn position(reader: &BaseConsumer<ClientEvents>) -> i64 {
    let offset = reader.position().ok().and_then(|list| Some(list.elements().first()?.offset()));
    if let Some(Offset::Offset(offset)) = offset { offset } else { 0 }
}

pub fn topic_deleted(topic: &str) -> Failure {
    Failure::fatal(
        Code::TopicDeleted,
        format!("topic {topic} has been deleted or truncated, and the pool's checkpoints with it"),
        "restart every daemon with its state directory, which has a recent checkpoint; the last events may come again",
    )
    .with_topic(topic)
}
