//! Backlogs, lookups and snapshots, whose requests are sized by the round trip. The tests count requests, and time nothing.

mod backlog;
mod snapshots;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::Result;
use xtask::servers::proxy::{Action, Protocol};
use xtask::servers::{Port, Proxy, ReplicaSet};

use crate::fixtures::Stream;

const NEAR: Duration = Duration::ZERO;
const FAR: Duration = Duration::from_millis(40);

/// A proxy to a replica set's one member, which counts the requests of some kind.
struct Link {
    proxy: Proxy,
    requests: Arc<AtomicUsize>,
}

impl Link {
    fn to(replica_set: &ReplicaSet) -> Result<Self> {
        let proxy = Proxy::start(Port::reserve()?, &replica_set.members[0].address(), Protocol::MongoDb)?;
        Ok(Self { proxy, requests: Arc::default() })
    }

    fn stream(&self, replica_set: &ReplicaSet) -> Result<Stream> {
        Stream::through(replica_set, &format!("mongodb://{}/?directConnection=true", self.proxy.address()))
    }

    /// Sets the round trip, and counts from now on the requests that have all these words.
    fn count(&self, round_trip: Duration, words: &'static [&str]) {
        let requests = Arc::clone(&self.requests);
        requests.store(0, Ordering::Relaxed);
        self.proxy.set_rule(move |message| {
            let counts = message.is_request && words.iter().all(|word| message.contains(word));
            requests.fetch_add(counts.into(), Ordering::Relaxed);
            Action::Delay(round_trip / 2)
        });
    }

    fn counted(&self) -> usize {
        self.requests.load(Ordering::Relaxed)
    }
}
