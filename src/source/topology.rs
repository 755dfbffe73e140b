//! The replica sets that one stream reads: a single one, or a cluster's shards and its config server.

use std::fmt;

use futures_util::future::try_join_all;

use super::Roster;
use super::cluster::Router;
use super::error::of_shard;
use super::start::freshest;
use crate::checkpoint::{ShardAddress, Standing, WAYS_OUT_OF_ANOTHER_DEPLOYMENT};
use crate::code::Code;
use crate::event::{Cut, NO_SHARD, Position, Timestamp, shard_number};
use crate::failure::{Failure, Result, Severity};

/// A replica set. It has no address unless it is in a cluster.
#[derive(Clone)]
pub struct Shard {
    pub address: Option<ShardAddress>,
    pub number: u32,
    pub roster: Roster,
}

impl Shard {
    pub(super) fn new(address: Option<ShardAddress>, roster: Roster) -> Self {
        Self {
            number: address.as_ref().map_or(NO_SHARD, |address| shard_number(&address.name)),
            address,
            roster,
        }
    }

    pub fn name(&self) -> Option<&str> {
        self.address.as_ref().map(|address| address.name.as_str())
    }

    pub fn is_config(&self) -> bool {
        self.address.as_ref().is_some_and(ShardAddress::is_config)
    }

    fn standing(&self, position: Position) -> Standing {
        Standing::new(self.roster.identity.clone(), self.address.clone(), position)
    }

    /// Fails if it is not the replica set that the stream stood in.
    pub fn resume(&self, Standing { set, position, .. }: &Standing) -> Result<Standing> {
        let live = &self.roster.identity;
        if set.is_same_as(live) {
            return Ok(self.standing(*position));
        }
        let cause =
            format!("the set was rebuilt: the checkpoint stands {position} in {set}, but it is now {live}");
        Err(self.explain(Failure::new(
            Code::DeploymentMismatch,
            Severity::Gap,
            cause,
            WAYS_OUT_OF_ANOTHER_DEPLOYMENT,
        )))
    }

    /// Says which shard it is about.
    pub fn explain(&self, failure: Failure) -> Failure {
        match &self.address {
            Some(address) => of_shard(address, failure),
            None => failure,
        }
    }
}

pub struct Topology {
    /// In order of their numbers. Elsewhere a shard is its place in this list.
    pub shards: Vec<Shard>,
    pub router: Option<Router>,
    /// In a unit of a pool, its shard. The only other is the config server, which is read for what it says of shards.
    pub unit: Option<String>,
}

impl Topology {
    pub(super) fn new(mut shards: Vec<Shard>, router: Option<Router>) -> Result<Self> {
        shards.sort_by_key(|shard| shard.number);
        if let Some([one, other]) = shards.array_windows().find(|[one, other]| one.number == other.number) {
            let names = [one, other].map(|shard| shard.name().unwrap_or_default());
            return Err(Failure::fatal(
                Code::ShardNameCollision,
                format!(
                    "the shards {names:?} have names with the same hash, so their events' ids would clash"
                ),
                "remove one, and add it under another name",
            ));
        }
        Ok(Self { shards, router, unit: None })
    }

    pub fn is_cluster(&self) -> bool {
        self.router.is_some()
    }

    /// Whether the changes on this shard are events of the stream.
    #[inline]
    pub fn publishes(&self, shard: &Shard) -> bool {
        self.unit.is_none() || self.unit.as_deref() == shard.name()
    }

    pub fn standings_at(&self, cut: Cut) -> Vec<Standing> {
        self.shards.iter().map(|shard| shard.standing(cut.in_shard(shard.number))).collect()
    }

    pub fn has_shard(&self, name: &str) -> bool {
        self.shards.iter().any(|shard| shard.name() == Some(name))
    }

    /// The latest that any member has told of, which may be a second or so old.
    pub fn last_write(&self) -> Timestamp {
        self.shards.iter().map(|shard| shard.roster.last_write()).max().unwrap_or_default()
    }

    /// The last write, committed or not, as of a moment after this call began.
    pub async fn fresh_last_write(&self) -> Result<Timestamp> {
        let pulses = self.ask_each(async |shard| freshest(&shard.roster).await?.member.pulse().await).await?;
        Ok(pulses.iter().map(|pulse| pulse.last_write).max().unwrap_or_default())
    }

    pub(super) async fn ask_each<'a, T, F: Future<Output = Result<T>>>(
        &'a self,
        question: impl Fn(&'a Shard) -> F,
    ) -> Result<Vec<T>> {
        let mut asked = Vec::new();
        for shard in &self.shards {
            let answer = question(shard);
            asked.push(async move { answer.await.map_err(|failure| shard.explain(failure)) });
        }
        try_join_all(asked).await
    }
}

impl fmt::Display for Topology {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let [Shard { address: None, roster, .. }] = &self.shards[..] {
            return roster.identity.fmt(f);
        }
        if let Some(address) = self
            .unit
            .as_ref()
            .and_then(|_| self.shards.iter().find(|it| self.publishes(it))?.address.as_ref())
        {
            return address.fmt(f);
        }
        let mut names =
            Vec::from_iter(self.shards.iter().filter(|shard| !shard.is_config()).filter_map(Shard::name));
        names.sort_unstable();
        write!(f, "the shards {names:?} and their config server")
    }
}
