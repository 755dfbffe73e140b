//! Servers that are far away, through a proxy that delays every message. It does not limit the bandwidth.

use std::time::Duration;

use anyhow::Result;
use xtask::servers::proxy::{Action, Protocol, Proxy};
use xtask::servers::{Port, ReplicaSet};

/// As between two regions of a cloud.
const ROUND_TRIP: Duration = Duration::from_millis(40);

pub fn distant_proxy(port: Port, server: &str, protocol: Protocol) -> Result<Proxy> {
    let proxy = Proxy::start(port, server, protocol)?;
    proxy.set_rule(|_| Action::Delay(ROUND_TRIP / 2));
    Ok(proxy)
}

/// The first member of a replica set, from far away.
pub struct FarMember(Proxy);

impl FarMember {
    pub fn of(replica_set: &ReplicaSet) -> Result<Self> {
        distant_proxy(Port::reserve()?, &replica_set.members[0].address(), Protocol::MongoDb).map(Self)
    }

    pub fn address(&self) -> String {
        self.0.address()
    }

    pub fn uri(&self) -> String {
        format!("mongodb://{}/?directConnection=true", self.address())
    }
}
