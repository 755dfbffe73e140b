//! The checkpoint topic as a daemon of a pool sees it: read from its start, and then followed.

use std::sync::Arc;
use std::time::Duration;

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as KafkaCode};
use rdkafka::{Message, Offset};
use tokio::sync::watch;

use crate::checkpoint::Register;
use crate::code::Code;
use crate::config::Terms;
use crate::failure::{Failure, Result};
use crate::sink::kafka::client::{Clients, Feedback, REQUEST_TIMEOUT, renew_password};
use crate::sink::kafka::contents::Contents;
use crate::sink::kafka::ledger::{Isolation, Ledger, Reader, TERMS_KEY};

/// A transaction's marker moves the position but is never delivered, so it is noticed only between polls.
const POLL_TIME: Duration = Duration::from_millis(25);

#[derive(Clone)]
pub struct Board {
    clients: Clients,
    view: watch::Receiver<View>,
    /// Only it can tell where the topic ends while a transaction is open.
    uncommitted: Arc<Reader>,
}

#[derive(Default)]
struct View {
    contents: Contents,
    /// The offset of the next record.
    through: i64,
    /// Why this daemon cannot stay in the pool.
    end: Option<Failure>,
}

impl Board {
    /// This daemon's `terms` are those at `terms_offset`. Any later ones must agree with them.
    pub(super) fn follow(clients: &Clients, terms: Terms, terms_offset: i64) -> Result<Self> {
        let ledger = Ledger::new(clients);
        let (reader, uncommitted) = (ledger.follower()?, Arc::new(ledger.reader(Isolation::Uncommitted)?));
        let (_, visible_end) = ledger.watermarks(&reader)?;
        let (sender, view) = watch::channel(View::default());
        let settings = Arc::clone(&clients.settings);
        std::thread::spawn(move || {
            while !sender.is_closed() {
                match reader.poll(POLL_TIME) {
                    Some(Ok(record)) => sender.send_modify(|view| {
                        if record.offset() < view.through {
                            view.end = Some(deleted(&settings.checkpoint_topic));
                        } else if record.key() == Some(TERMS_KEY.as_bytes()) && record.offset() > terms_offset
                        {
                            view.end = view
                                .end
                                .take()
                                .or(terms.check_against(record.payload().unwrap_or_default()).err());
                        }
                        view.contents.absorb(&settings, &record);
                        view.through = record.offset() + 1;
                    }),
                    Some(Err(KafkaError::MessageConsumption(KafkaCode::Authentication))) => {
                        renew_password(&settings, reader.client())
                    }
                    // The client keeps trying, and a unit that waits for it says so.
                    Some(Err(_)) => {}
                    None => {
                        let position = position(&reader);
                        if position > sender.borrow().through {
                            sender.send_modify(|view| view.through = position);
                        }
                    }
                }
            }
        });
        let board = Self { clients: clients.clone(), view, uncommitted };
        tokio::runtime::Handle::current().block_on(board.read_through(visible_end))?;
        Ok(board)
    }

    /// As far as it has been read, which an open transaction can hold up.
    pub fn register(&self) -> Result<Register> {
        self.look(Register::clone)
    }

    pub fn look<T>(&self, at: impl FnOnce(&Register) -> T) -> Result<T> {
        self.view.borrow().register().map(at)
    }

    /// The keys of the snapshot requests that no unit will read again.
    pub fn served_requests(&self) -> Vec<String> {
        self.view.borrow().contents.served_requests()
    }

    pub(super) fn is_pooled(&self) -> bool {
        self.view.borrow().contents.is_pooled
    }

    pub async fn wait_for(&self, mut holds: impl FnMut(&Register) -> bool) -> Result<()> {
        self.wait_for_view(|view| holds(&view.contents.register)).await
    }

    /// Returns once it has all that was committed before the call.
    pub async fn catch_up(&self) -> Result<()> {
        let end = self.end().await?;
        self.wait_for_view(|view| view.through >= end).await
    }

    pub(super) async fn settled(&self) -> Result<Register> {
        let end = self.end().await?;
        let read =
            tokio::time::timeout(2 * REQUEST_TIMEOUT, self.wait_for_view(|view| view.through >= end)).await;
        read.map_err(|_| Ledger::new(&self.clients).still_open())??;
        self.register()
    }

    /// However long the topic is, for as long as it keeps coming.
    async fn read_through(&self, end: i64) -> Result<()> {
        let mut view = self.view.clone();
        while view.borrow_and_update().through < end {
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
        let (board, read) = (self.clone(), self.view.borrow().through);
        let asked = tokio::task::spawn_blocking(move || {
            // This reader is never polled, so it does not hear why it fails.
            let watermarks = Ledger::new(&board.clients).watermarks(&board.uncommitted);
            watermarks.inspect_err(|_| renew_password(&board.clients.settings, board.uncommitted.client()))
        });
        match asked.await.unwrap_or_else(|ended| std::panic::resume_unwind(ended.into_panic()))? {
            (_, end) if end < read => Err(deleted(&self.clients.settings.checkpoint_topic)),
            (_, end) => Ok(end),
        }
    }

    async fn wait_for_view(&self, mut holds: impl FnMut(&View) -> bool) -> Result<()> {
        let mut view = self.view.clone();
        let found = view.wait_for(|view| view.end.is_some() || holds(view)).await;
        found.expect("its thread runs while there is a board").register().map(drop)
    }
}

impl View {
    fn register(&self) -> Result<&Register> {
        self.end.clone().map_or_else(|| self.contents.register(), Err)
    }
}

fn position(reader: &BaseConsumer<Feedback>) -> i64 {
    let offset = reader.position().ok().and_then(|list| Some(list.elements().first()?.offset()));
    if let Some(Offset::Offset(offset)) = offset { offset } else { 0 }
}

pub(super) fn deleted(topic: &str) -> Failure {
    Failure::fatal(
        Code::TopicDeleted,
        format!("topic {topic} has been deleted or cut short, and the pool's checkpoints with it"),
        "restart every daemon with its state folder, which has a recent copy; the last events may come again",
    )
    .with_topic(topic)
}
