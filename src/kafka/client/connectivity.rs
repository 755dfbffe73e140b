//! Finds out within seconds whether the brokers can be used at all.

use std::net::{TcpStream, ToSocketAddrs};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rdkafka::metadata::{Metadata, MetadataBroker};
use rdkafka::producer::{BaseProducer, Producer};
use tokio::time::Instant;

use super::config::Clients;
use super::context::ClientEvents;
use super::signed_in::SignedIn;
use crate::code::Code;
use crate::failure::{Failure, Result};
use crate::runtime::{QuickestAnswer, RoundTrip};

const METADATA_TIMEOUT: Duration = Duration::from_secs(4);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const TIMED_REQUESTS: usize = 4;

type Probe = SignedIn<BaseProducer<ClientEvents>>;

pub const CHECK_LISTENERS: &str =
    "set advertised.listeners on the brokers to addresses that can be reached from here";

/// A broker's advertised address. Every request after the first goes there, and in a container the address is often
/// wrong.
pub struct AdvertisedBroker {
    pub host: String,
    port: u16,
}

impl From<&MetadataBroker> for AdvertisedBroker {
    fn from(broker: &MetadataBroker) -> Self {
        Self { host: broker.host().to_owned(), port: broker.port() as u16 }
    }
}

impl AdvertisedBroker {
    pub fn address(&self) -> String {
        format!("{}:{}", self.host, self.port)
    }

    pub fn connect(&self) -> Option<TcpStream> {
        let mut addresses = (self.host.as_str(), self.port).to_socket_addrs().ok()?;
        addresses.find_map(|address| TcpStream::connect_timeout(&address, CONNECT_TIMEOUT).ok())
    }

    pub fn answers(&self) -> bool {
        self.connect().is_some()
    }
}

/// Returns how far away the brokers are.
pub fn check_connectivity(clients: &Clients) -> Result<RoundTrip> {
    let (probe, metadata) = connect(clients, "reach Kafka")?;
    let brokers = Vec::from_iter(metadata.brokers().iter().map(AdvertisedBroker::from));
    if brokers.iter().any(AdvertisedBroker::answers) {
        return Ok(measure_round_trip(clients, &probe));
    }
    let (given, shown) =
        (&clients.settings.brokers, Vec::from_iter(brokers.iter().map(AdvertisedBroker::address)));
    Err(Failure::transient(
        Code::KafkaBrokerUnreachable,
        format!("Kafka at {given} advertises the brokers {shown:?}, and none of those answers"),
        CHECK_LISTENERS,
    ))
}

pub fn advertised_brokers(clients: &Clients) -> Result<Vec<AdvertisedBroker>> {
    Ok(probe(clients, "reach Kafka")?.brokers().iter().map(AdvertisedBroker::from).collect())
}

/// Fetches metadata on a new connection. If that fails, the failure names the connection's own error.
pub fn probe(clients: &Clients, action: &str) -> Result<Metadata> {
    connect(clients, action).map(|(_, metadata)| metadata)
}

/// A request can also wait for a new connection or for a busy broker, so a slow answer is not believed at once.
fn measure_round_trip(clients: &Clients, probe: &Probe) -> RoundTrip {
    let answers = QuickestAnswer::default();
    for _ in 0..TIMED_REQUESTS {
        let asked_at = Instant::now();
        if probe.client().fetch_metadata(Some(&clients.settings.checkpoint_topic), METADATA_TIMEOUT).is_ok() {
            answers.note(asked_at.elapsed());
        }
        if answers.round_trip().is_near() {
            break;
        }
    }
    answers.round_trip()
}

fn connect(clients: &Clients, action: &str) -> Result<(Probe, Metadata)> {
    let settings = &clients.settings;
    let probe = clients.create::<BaseProducer<_>>(&clients.plain())?;
    // Only a poll delivers the connection errors, which say more than the timeout does. The errors queue behind log
    // lines, so one poll is not enough.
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
    let metadata = metadata.map_err(|error| probe.context().explain(settings, action, &error))?;
    Ok((probe, metadata))
}
