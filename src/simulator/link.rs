//! The network between one process and the servers.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::world::{Service, World, WorldState};
use crate::code::Code;
use crate::failure::{Failure, Result};
use crate::runtime::RoundTrip;

/// How often a request to a server that is silent looks whether the server is back.
const RETRY_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub struct Link {
    pub world: World,
    pub process: usize,
}

#[derive(PartialEq, Eq)]
pub enum Reachability {
    Answers,
    RefusesConnections,
    Silent,
}

impl Link {
    /// A request that fails if it is not answered within `limit`. It may have taken effect all the same.
    pub async fn call<T>(
        &self,
        service: Service,
        limit: Duration,
        reachability: impl Fn(&WorldState) -> Reachability,
        serve: impl FnOnce(&mut WorldState) -> T,
    ) -> Result<T> {
        let exchange = async {
            loop {
                match self.arrive(service, &reachability).await {
                    Reachability::Answers => break,
                    Reachability::RefusesConnections => {
                        return Err(no_answer(service, "refuses connections"));
                    }
                    Reachability::Silent => sleep(RETRY_INTERVAL).await,
                }
            }
            let answer = self.world.with(serve);
            if self.loses_reply(service) {
                if self.world.with(|world| world.rng.bool()) {
                    std::future::pending::<()>().await;
                }
                return Err(no_answer(service, "closed the connection"));
            }
            self.travel().await;
            Ok(answer)
        };
        timeout(limit, exchange).await.unwrap_or_else(|_| Err(no_answer(service, "did not answer in time")))
    }

    /// A request that takes effect exactly once, however long that takes, as that of an idempotent producer does.
    pub async fn call_until_answered<T>(
        &self,
        service: Service,
        reachability: impl Fn(&WorldState) -> Reachability,
        serve: impl FnOnce(&mut WorldState) -> T,
    ) -> T {
        while self.arrive(service, &reachability).await != Reachability::Answers {
            sleep(RETRY_INTERVAL).await;
        }
        let answer = self.world.with(serve);
        if self.loses_reply(service) {
            sleep(self.world.millis(100..2000)).await;
        }
        self.travel().await;
        answer
    }

    /// The time that one message takes. Work that a process has spawned outside its own tasks stops here while the process
    /// is frozen, and for good once it is dead.
    pub async fn travel(&self) {
        let delay =
            self.world.with(|world| world.rng.u64(1..4 + world.processes[self.process].extra_delay_ms));
        sleep(Duration::from_millis(delay)).await;
        while let Some(thawed) = self.world.with(|world| {
            let process = &world.processes[self.process];
            (process.is_frozen || process.is_dead).then(|| Arc::clone(&process.thawed).notified_owned())
        }) {
            thawed.await;
        }
    }

    /// Every other process takes its servers for distant, and sizes its requests so.
    pub fn round_trip(&self) -> RoundTrip {
        RoundTrip(Duration::from_millis(if self.process.is_multiple_of(2) { 2 } else { 40 }))
    }

    pub fn is_dead(&self) -> bool {
        self.world.with(|world| world.processes[self.process].is_dead)
    }

    async fn arrive(
        &self,
        service: Service,
        reachability: impl Fn(&WorldState) -> Reachability,
    ) -> Reachability {
        self.travel().await;
        self.world.with(|world| {
            world.note_step(self.process);
            if world.processes[self.process].cut_off_from == Some(service) {
                Reachability::Silent
            } else {
                reachability(world)
            }
        })
    }

    fn loses_reply(&self, service: Service) -> bool {
        self.world.with(|world| {
            let is_lost =
                world.processes[self.process].loses_reply_from.take_if(|it| *it == service).is_some();
            if is_lost {
                world.count_fault("lost reply");
            }
            is_lost
        })
    }
}

pub fn no_answer(service: Service, what: &str) -> Failure {
    let code = if service == Service::Mongo { Code::MongodbUnreachable } else { Code::KafkaUnreachable };
    Failure::transient(code, format!("{service:?} {what}"), "wait")
}
