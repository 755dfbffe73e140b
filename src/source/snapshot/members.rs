//! Which member a snapshot reads.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Scanner;
use crate::order::{Follow, MAX_LAG_SECONDS, Role};
use crate::source::roster::Seat;
use crate::source::{Shard, Topology};

/// For this long after a failed read, any other member is preferred.
const TIME_AVOIDED: Duration = Duration::from_secs(30);

pub struct Members {
    topology: Arc<Topology>,
    follow: Follow,
    avoided_since: HashMap<String, Instant>,
    failed_at: HashMap<String, Instant>,
}

/// Why a process cannot be read.
#[derive(PartialEq, Eq)]
pub enum Absence {
    ForNow,
    /// Every member answers, and none is that process.
    ForGood,
}

impl Members {
    pub fn new(topology: Arc<Topology>, follow: Follow) -> Self {
        Self { topology, follow, avoided_since: HashMap::new(), failed_at: HashMap::new() }
    }

    /// On a cluster, its `mongos`.
    pub fn best(&self) -> Option<Scanner> {
        Scanner::through_router(&self.topology).or_else(|| self.best_of(&self.topology.shards[0]))
    }

    pub fn best_of_each_shard(&self) -> Vec<(String, Scanner)> {
        self.topology
            .shards
            .iter()
            .filter_map(|shard| Some((shard.name()?.to_owned(), self.best_of(shard)?)))
            .collect()
    }

    fn best_of(&self, shard: &Shard) -> Option<Scanner> {
        let preferred = if self.follow == Follow::Primary { Role::Primary } else { Role::Secondary };
        let seats = shard.roster.seats();
        let allowed = seats.iter().filter(|seat| self.follow == Follow::All || seat.role == Some(preferred));
        let seat = allowed.filter(|seat| self.is_ready(seat)).min_by_key(|seat| {
            let lags =
                shard.roster.last_write().seconds.saturating_sub(seat.last_write().seconds) > MAX_LAG_SECONDS;
            let is_avoided =
                self.avoided_since.get(seat.member.address()).is_some_and(|at| at.elapsed() < TIME_AVOIDED);
            (lags, is_avoided, seat.role != Some(preferred))
        })?;
        Scanner::of(seat, shard, &self.topology)
    }

    pub fn running(&self, process: &str) -> Result<Scanner, Absence> {
        let mut absence = Absence::ForGood;
        for shard in &self.topology.shards {
            for seat in shard.roster.seats().iter() {
                let Some(pulse) = seat.pulse else {
                    absence = Absence::ForNow;
                    continue;
                };
                if pulse.process.is_some_and(|it| it.to_hex() == process) {
                    let scanner = Scanner::of(seat, shard, &self.topology);
                    return scanner.filter(|_| self.is_ready(seat)).ok_or(Absence::ForNow);
                }
            }
        }
        Err(absence)
    }

    /// It is well, but another may have what it lacks.
    pub fn avoid(&mut self, address: &str) {
        self.avoided_since.insert(address.to_owned(), Instant::now());
    }

    /// It also counts as absent until it is heard from again.
    pub fn blame(&mut self, address: &str) {
        self.avoid(address);
        self.failed_at.insert(address.to_owned(), Instant::now());
    }

    /// The stream waits for each read, so a member that has failed must first be heard from again.
    fn is_ready(&self, seat: &Seat) -> bool {
        let failed_at = self.failed_at.get(seat.member.address()).copied();
        seat.is_readable() && seat.pulse.map(|it| it.asked_at) > failed_at
    }
}
