//! Real MongoDB and Kafka servers on loopback, installed on first use.

mod broker;
mod cluster;
mod entrance;
pub(crate) mod install;
mod mongod;
mod port;
pub mod proxy;
mod replica_set;

use std::net::TcpStream;
use std::path::Path;

use anyhow::{Result, bail};
pub use broker::{Broker, BrokerPlan};
pub use cluster::{Cluster, ClusterPlan};
pub use entrance::Entrance;
pub use install::{DEFAULT_MONGODB, MONGODB_VERSIONS, install_all};
pub use mongod::Mongod;
pub use port::Port;
pub use proxy::Proxy;
pub use replica_set::{ReplicaSet, SetPlan};

use crate::process::Process;
use crate::wait_until;

fn wait_until_listening(server: &mut Process, port: &Port, log: &Path) -> Result<()> {
    wait_until(&format!("a server to listen on {}", port.address()), || {
        if let Some(status) = server.exit_status()? {
            bail!("the server ended with {status}:\n{}", crate::daemon::last_lines(log));
        }
        Ok(TcpStream::connect(port.address()).is_ok())
    })
}
