//! A new topic for each round, checked and then deleted.

use std::cell::Cell;

use anyhow::{Result, ensure};
use xtask::daemon::Optail;
use xtask::records::count_records;
use xtask::servers::Broker;

use super::backlog::Backlog;
use super::race::Sample;

const PARTITIONS: i32 = 6;

pub struct Topics {
    pub broker: Broker,
    used: Cell<u32>,
}

/// Where a stream or a connector of this name puts the backlog's records.
pub struct Topic {
    pub prefix: String,
    pub name: String,
}

impl Topics {
    pub fn start() -> Result<Self> {
        Ok(Self { broker: Broker::start_for_benchmark()?, used: Cell::new(0) })
    }

    pub fn create(&self) -> Result<Topic> {
        let prefix = format!("round{}", self.used.replace(self.used.get() + 1));
        let name = format!("{prefix}.shop.orders");
        self.broker.create_topic(&name, PARTITIONS)?;
        Ok(Topic { prefix, name })
    }

    /// `write` must leave exactly so many committed records.
    pub fn fill<T>(&self, records: i64, write: impl FnOnce(&Topic) -> Result<T>) -> Result<T> {
        let topic = self.create()?;
        let written = write(&topic)?;
        let found = count_records(&self.broker, &topic.name)?;
        ensure!(found == records, "{} has {found} records, not {records}", topic.name);
        self.broker.delete_topic(&topic.name)?;
        Ok(written)
    }

    pub fn deliver(&self, backlog: Backlog, optail: &Optail, flags: &[&str]) -> Result<Sample> {
        self.fill(backlog.changes, |topic| self.deliver_to(topic, backlog, optail, flags))
    }

    pub fn deliver_to(
        &self,
        topic: &Topic,
        backlog: Backlog,
        optail: &Optail,
        flags: &[&str],
    ) -> Result<Sample> {
        // As in any round but the first, nothing is expected on stdout.
        backlog.deliver(&self.aim(optail, topic), 1, flags)
    }

    pub fn aim(&self, optail: &Optail, topic: &Topic) -> Optail {
        optail.clone().with(&["--kafka", &self.broker.address(), "--name", &topic.prefix])
    }
}
