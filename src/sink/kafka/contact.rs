//! Finds out within seconds whether the brokers can be used at all.

use std::net::{TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use rdkafka::producer::{BaseProducer, Producer};

use super::client::Clients;
use crate::failure::{Failure, Result};

const METADATA_TIMEOUT: Duration = Duration::from_secs(4);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

pub fn first_contact(clients: &Clients) -> Result<()> {
    let settings = &clients.settings;
    let probe: BaseProducer<_> = clients.create(&clients.plain())?;
    let metadata = probe
        .client()
        .fetch_metadata(Some(&settings.checkpoint_topic), METADATA_TIMEOUT)
        .map_err(|error| {
            // Polling hands over the connection errors, which say more than the timeout does. Each call takes one
            // event, and log lines are events too.
            let deadline = Instant::now() + Duration::from_millis(100);
            while Instant::now() < deadline {
                probe.poll(Duration::from_millis(10));
            }
            probe.context().explain(settings, "reach Kafka", &error)
        })?;

    // All later requests go to the addresses that the brokers advertise, which in a container are often wrong.
    let advertised: Vec<_> = metadata.brokers().iter().map(|it| (it.host(), it.port() as u16)).collect();
    let mut addresses = advertised.iter().flat_map(ToSocketAddrs::to_socket_addrs).flatten();
    if addresses.any(|address| TcpStream::connect_timeout(&address, CONNECT_TIMEOUT).is_ok()) {
        return Ok(());
    }
    let shown: Vec<_> = advertised.iter().map(|(host, port)| format!("{host}:{port}")).collect();
    Err(Failure::passing(
        format!("Kafka at {} advertises the brokers {shown:?}, and none of those answers", settings.brokers),
        "set advertised.listeners on the brokers to addresses that can be reached from here",
    ))
}
