//! Real servers on loopback, installed on first use.

mod broker;
mod client;
mod cluster;
pub(crate) mod install;
mod mongod;
mod port;
mod postgresql;
pub mod proxy;
mod registry;
mod replica_set;

use std::net::TcpStream;
use std::panic::resume_unwind;
use std::path::Path;
use std::thread;

use anyhow::{Result, bail};
pub use broker::{Broker, BrokerPlan};
pub use client::MongoClient;
pub use cluster::{Cluster, ClusterPlan};
pub use install::{MONGODB_VERSIONS, default_mongodb, duckdb, install_all};
pub use mongod::Mongod;
pub use port::Port;
pub use postgresql::PostgreSql;
pub use proxy::Proxy;
pub use registry::Registry;
pub use replica_set::{ReplicaSet, ReplicaSetPlan};

use crate::process::Process;
use crate::wait_until;

/// Starts this many things at once, as most of a server's start is waiting. They are returned in order.
fn start_each<T: Send>(count: usize, start: impl Fn(usize) -> Result<T> + Sync) -> Result<Vec<T>> {
    let start = &start;
    thread::scope(|scope| {
        let threads = Vec::from_iter((0..count).map(|index| scope.spawn(move || start(index))));
        threads.into_iter().map(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic))).collect()
    })
}

/// The servers are on loopback, whatever proxy the environment names.
fn http_client() -> ureq::Agent {
    ureq::Agent::config_builder().proxy(None).http_status_as_error(false).build().into()
}

fn wait_until_listening(server: &mut Process, port: &Port, log: &Path) -> Result<()> {
    wait_until(&format!("a server to listen on {}", port.address()), || {
        if let Some(status) = server.exit_status()? {
            bail!("the server ended with {status}:\n{}", crate::daemon::last_lines(log));
        }
        Ok(TcpStream::connect(port.address()).is_ok())
    })
}
