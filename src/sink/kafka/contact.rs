//! Finds out within seconds whether the brokers can be used at all.

use std::net::{TcpStream, ToSocketAddrs};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rdkafka::producer::{BaseProducer, Producer};

use super::client::Clients;
use crate::failure::{Failure, Result};

const METADATA_TIMEOUT: Duration = Duration::from_secs(4);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

pub const CHECK_LISTENERS: &str =
    "set advertised.listeners on the brokers to addresses that can be reached from here";

/// All later requests go to the addresses that the brokers advertise, which in a container are often wrong.
pub struct Advertised {
    host: String,
    port: u16,
}

impl Advertised {
    pub fn address(&self) -> String {
        format!("{}:{}", self.host, self.port)
    }

    pub fn answers(&self) -> bool {
        let mut addresses = (self.host.as_str(), self.port).to_socket_addrs().into_iter().flatten();
        addresses.any(|address| TcpStream::connect_timeout(&address, CONNECT_TIMEOUT).is_ok())
    }
}

pub fn first_contact(clients: &Clients) -> Result<()> {
    let brokers = advertised_brokers(clients)?;
    if brokers.iter().any(Advertised::answers) {
        return Ok(());
    }
    let (given, shown) = (&clients.settings.brokers, Vec::from_iter(brokers.iter().map(Advertised::address)));
    Err(Failure::passing(
        format!("Kafka at {given} advertises the brokers {shown:?}, and none of those answers"),
        CHECK_LISTENERS,
    ))
}

pub fn advertised_brokers(clients: &Clients) -> Result<Vec<Advertised>> {
    let settings = &clients.settings;
    let probe: BaseProducer<_> = clients.create(&clients.plain())?;
    // Polling hands over the connection errors, which say more than the timeout does. They queue behind log lines.
    let is_asking = AtomicBool::new(true);
    let metadata = std::thread::scope(|scope| {
        scope.spawn(|| {
            while is_asking.load(Ordering::Relaxed) {
                probe.poll(Duration::from_millis(2));
            }
        });
        let answer = probe.client().fetch_metadata(Some(&settings.checkpoint_topic), METADATA_TIMEOUT);
        is_asking.store(false, Ordering::Relaxed);
        answer
    });
    let metadata = metadata.map_err(|error| probe.context().explain(settings, "reach Kafka", &error))?;
    let brokers = metadata.brokers().iter();
    Ok(brokers.map(|it| Advertised { host: it.host().to_owned(), port: it.port() as u16 }).collect())
}
