//! Proxies between the daemons and every server, and what they do to the daemons' connections.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use crate::servers::proxy::{Action, Protocol};
use crate::servers::{Broker, BrokerPlan, Port, Proxy, ReplicaSet};
use crate::wait_until;

/// The daemons' application name in MongoDB, and their client id in Kafka.
const CLIENT: &str = "optail";
const LISTENER: &str = "PROXIED";

#[derive(Debug, Clone, Copy)]
pub enum NetworkFault {
    /// Connections close at any byte of a request or a reply.
    Cut,
    /// Connections stay open and carry nothing, from a request or from its reply on.
    BlackHole,
    /// Messages are late, each by a time of its own.
    Delay,
}

pub struct Network {
    mongodb: Vec<Proxy>,
    kafka: Proxy,
}

impl Network {
    /// The broker has a listener for the daemons alone, which advertises the proxy.
    pub fn with_broker() -> Result<(Self, Broker)> {
        let port = Port::reserve()?;
        let (listeners, misadvertised) = (vec![(LISTENER, "PLAINTEXT")], Some((LISTENER, port.address())));
        let broker = BrokerPlan { listeners, misadvertised, ..BrokerPlan::default() }.start()?;
        let kafka = Proxy::start(port, &broker.address_of(LISTENER)?, Protocol::Kafka)?;
        Ok((Self { mongodb: Vec::new(), kafka }, broker))
    }

    pub fn kafka_address(&self) -> String {
        self.kafka.address()
    }

    /// Returns the proxy's address.
    pub fn add_server(&mut self, address: &str) -> Result<String> {
        let proxy = Proxy::start(Port::reserve()?, address, Protocol::MongoDb)?;
        let address = proxy.address();
        self.mongodb.push(proxy);
        Ok(address)
    }

    /// Clients find the members in the replica set's config, so each is renamed there to its proxy. Returns the new
    /// names.
    pub fn add_replica_set(&mut self, replica_set: &ReplicaSet) -> Result<Vec<String>> {
        let hosts: Vec<_> = replica_set
            .members
            .iter()
            .map(|member| self.add_server(&member.address()))
            .collect::<Result<_>>()?;
        replica_set.reconfigure(|members| {
            for (member, host) in members.iter_mut().filter_map(|it| it.as_document_mut()).zip(&hosts) {
                member.insert("host", host);
            }
        })?;
        wait_until("every member to know its new name", || {
            Ok(replica_set.members.iter().zip(&hosts).all(|(member, host)| {
                member
                    .admin(bson::doc! { "hello": 1 })
                    .is_ok_and(|hello| hello.get_str("me").is_ok_and(|me| me == host))
            }))
        })?;
        replica_set.wait_until_all_joined()?;
        Ok(hosts)
    }

    /// Returns once a message has been hit. Other clients, and the members among themselves, are left alone.
    pub fn disturb(&self, protocol: Protocol, trouble: NetworkFault, rng: &mut StdRng) -> Result<()> {
        let proxies = match (protocol, trouble) {
            (Protocol::Kafka, _) => std::slice::from_ref(&self.kafka),
            // These connections never recover, and the stream must go on without waiting for that.
            (Protocol::MongoDb, NetworkFault::BlackHole) => {
                std::slice::from_ref(self.mongodb.choose(rng).context("there is no server")?)
            }
            (Protocol::MongoDb, _) => &self.mongodb,
        };
        let has_hit = Arc::new(AtomicBool::new(false));
        for proxy in proxies {
            let (mut rng, has_hit) = (StdRng::from_rng(rng), Arc::clone(&has_hit));
            proxy.set_rule(move |message| {
                if !message.is_of_client(CLIENT) {
                    return Action::Pass;
                }
                let action = match trouble {
                    NetworkFault::Cut if rng.random_bool(0.2) => {
                        Action::CutAfter(rng.random_range(..=message.bytes.len()))
                    }
                    NetworkFault::BlackHole if rng.random_bool(0.5) => Action::BlackHole,
                    NetworkFault::Delay => Action::Delay(Duration::from_millis(rng.random_range(0..1500))),
                    _ => return Action::Pass,
                };
                has_hit.store(true, Ordering::Relaxed);
                action
            });
        }
        wait_until("a message of the daemons to be hit", || Ok(has_hit.load(Ordering::Relaxed)))
    }

    pub fn heal(&self, protocol: Protocol, trouble: NetworkFault) {
        match protocol {
            Protocol::MongoDb => self.mongodb.iter().for_each(Proxy::pass_all),
            Protocol::Kafka => self.kafka.pass_all(),
        }
        // There is no other broker to go on with, and a client would wait a minute before it connects again.
        if let (Protocol::Kafka, NetworkFault::BlackHole) = (protocol, trouble) {
            self.kafka.cut_all();
        }
    }
}
