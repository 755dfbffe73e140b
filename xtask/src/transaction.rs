//! A transaction of another program, which hides all later records of its partition from `read_committed` consumers.

use std::time::Duration;

use anyhow::Result;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};

use crate::servers::Broker;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);

pub struct OpenTransaction(BaseProducer);

impl OpenTransaction {
    /// Writes one record to the topic. The broker does not time the transaction out before a test's wait would fail.
    pub fn begin(broker: &Broker, topic: &str) -> Result<Self> {
        let producer: BaseProducer = broker
            .client_config()
            .set("transactional.id", format!("other-{topic}"))
            .set("transaction.timeout.ms", "600000")
            .create()?;
        producer.init_transactions(REQUEST_TIMEOUT)?;
        producer.begin_transaction()?;
        producer.send(BaseRecord::to(topic).key("other").payload("x")).map_err(|(error, _)| error)?;
        producer.flush(REQUEST_TIMEOUT)?;
        Ok(Self(producer))
    }

    pub fn abort(self) -> Result<()> {
        Ok(self.0.abort_transaction(REQUEST_TIMEOUT)?)
    }
}
