//! A broker with a new topic for each round, which is checked and then deleted.

use std::cell::Cell;

use anyhow::{Result, ensure};
use xtask::daemon::Optail;
use xtask::records::count_records;
use xtask::servers::proxy::{Protocol, Proxy};
use xtask::servers::{Broker, BrokerPlan, Port};

use super::backlog::Backlog;
use super::distance::distant_proxy;
use super::race::Sample;

const PARTITIONS: i32 = 6;
/// optail's default, which every other producer is given too.
pub const COMPRESSION: &str = "lz4";

pub struct Topics {
    pub broker: Broker,
    far: Proxy,
    used: Cell<u32>,
}

/// Where a stream or a connector of this name puts the backlog's records.
pub struct Topic {
    pub prefix: String,
    pub name: String,
}

impl Topics {
    pub fn start() -> Result<Self> {
        let port = Port::reserve()?;
        let plan = BrokerPlan {
            listeners: vec![("FAR", "PLAINTEXT")],
            misadvertised: Some(("FAR", port.address())),
            ..BrokerPlan::for_benchmark()
        };
        let broker = plan.start()?;
        let far = distant_proxy(port, &broker.address_of("FAR")?, Protocol::Kafka)?;
        Ok(Self { broker, far, used: Cell::new(0) })
    }

    /// The address at which the same broker is far away.
    pub fn far_address(&self) -> String {
        self.far.address()
    }

    pub fn unused_name(&self) -> String {
        format!("round{}", self.used.replace(self.used.get() + 1))
    }

    pub fn create(&self) -> Result<Topic> {
        let prefix = self.unused_name();
        let name = format!("{prefix}.shop.orders");
        self.broker.create_topic(&name, PARTITIONS)?;
        // As optail does in a topic that it creates itself.
        self.broker.set_topic_option(&name, "max.message.bytes", &(512 << 20).to_string())?;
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

    /// A flag `--kafka` of the run itself overrides the address.
    pub fn aim(&self, optail: &Optail, topic: &Topic) -> Optail {
        optail.clone().with_variable("OPTAIL_KAFKA", &self.broker.address()).with(&["--name", &topic.prefix])
    }
}
