//! Keeps each document's changes in order when its old and its new shard are different units of a pool.
//!
//! At a hand-over, a unit first commits all that came before, and only then waits for the donor to have done so. A
//! wait is therefore only ever for an earlier hand-over to be passed, so moves that cross cannot block each other.

use std::time::Duration;

use tokio::time::timeout;
use tracing::{info, warn};

use super::attempt::Stream;
use super::outlet::Outlet;
use super::preflight;
use crate::checkpoint::{Bequest, Register};
use crate::code::Code;
use crate::event::Timestamp;
use crate::failure::Result;
use crate::oplog::{ChunkMove, Handover};
use crate::retry::LogThrottle;
use crate::sink::Board;
use crate::snapshot::{Arrivals, Key, Snapshots, Wanted};

const WAIT_WORTH_A_WARNING: Duration = Duration::from_secs(5);

/// They are all in the checkpoint, which must not grow for as long as an heir is stuck.
const MAX_OPEN_BEQUESTS: usize = 128;

/// One unit's view of the others.
pub struct Peers<'a> {
    pub stream: &'a Stream,
    pub board: &'a Board,
    /// Its own.
    pub shard: String,
}

impl Peers<'_> {
    /// The stream stands just before `time`, and may go on when this returns.
    pub async fn pass(&self, time: Timestamp, handovers: &[Handover], outlet: &mut Outlet<'_>) -> Result<()> {
        self.await_room_for_bequests(time, outlet).await?;
        // A request that is made from now on is carried out only beyond this time, by whoever has the documents then.
        let mut reminder = LogThrottle::default();
        while timeout(WAIT_WORTH_A_WARNING, self.board.catch_up()).await.ok().transpose()?.is_none() {
            if reminder.is_due() {
                warn!(
                    code = %Code::TaskWaitsForKafka,
                    "waiting at a hand-over for Kafka, or for the open transaction of a daemon that has died"
                );
            }
        }
        self.tend(outlet)?;
        if !handovers.iter().all(|handover| matches!(handover, Handover::Chunk(_))) {
            preflight::check_key(&self.stream.settings, &self.stream.deployment).await?;
        }
        let mut bequests = Vec::new();
        for handover in handovers {
            bequests.extend(self.bequest(time, handover, &mut outlet.snapshots).await?);
        }
        if let Some(unit) = &mut outlet.unit {
            // After a restart it may have been here before.
            bequests.retain(|bequest| !unit.bequests.contains(bequest));
            unit.bequests.extend(bequests);
            unit.arrived = Some(time);
        }
        outlet.commit().await;

        for handover in handovers.iter().filter(|handover| handover.may_go_to(&self.shard)) {
            let purpose = format!("to reach the hand-over at {time}");
            self.wait(&purpose, |register| register.awaited(handover.donor(), time)).await?;
        }
        self.board.look(|register| {
            for bequest in register.bequests().filter(|it| it.at == time && it.is_for(&self.shard)) {
                outlet.snapshots.add_once(bequest.wanted.clone(), bequest.only.clone());
            }
        })
    }

    /// For the root. A shard's name and slot may be used again only once its unit has ended.
    pub async fn await_retirement(&self, shard: &str, outlet: &mut Outlet<'_>) -> Result<()> {
        outlet.commit().await;
        self.wait("to be read to its end", |register| {
            register.live_units().map(|(unit, _)| unit.shard.as_str()).find(|&live| live == shard)
        })
        .await
    }

    /// Returns when [`tend`](Self::tend) has a request to take on.
    pub async fn has_request(&self, outlet: &Outlet<'_>) {
        let heard = outlet.unit.as_ref().map_or(0, |unit| unit.heard);
        // `tend` meets any failure too.
        drop(self.board.wait_for(|register| register.requests_from(heard).next().is_some()).await);
    }

    /// Takes on new requests for snapshots, and forgets the bequests that have been taken up.
    pub fn tend(&self, outlet: &mut Outlet<'_>) -> Result<()> {
        let Some(unit) = &mut outlet.unit else { return Ok(()) };
        self.board.look(|register| {
            unit.bequests.retain(|bequest| !register.is_taken_up(bequest));
            for (offset, request) in register.requests_from(unit.heard) {
                outlet.snapshots.add(Wanted::Matching(request.patterns.clone()));
                unit.heard = offset + 1;
            }
        })
    }

    /// Only earlier hand-overs are waited for, and an heir can pass those without any more help from this unit.
    async fn await_room_for_bequests(&self, time: Timestamp, outlet: &Outlet<'_>) -> Result<()> {
        let bequests = outlet.unit.as_ref().map_or(&[][..], |unit| &unit.bequests);
        let Some(oldest) = bequests.first().filter(|it| bequests.len() >= MAX_OPEN_BEQUESTS && it.at < time)
        else {
            return Ok(());
        };
        let purpose = format!("to take on the copies that were handed over at {}", oldest.at);
        // An heir that has yet to take it up has not arrived here either, which gives its name for the log.
        self.wait(&purpose, |register| {
            register.awaited(oldest.heir.as_deref(), time).filter(|_| !register.is_taken_up(oldest))
        })
        .await
    }

    /// What the receiver must copy because this unit no longer can.
    async fn bequest(
        &self,
        at: Timestamp,
        handover: &Handover,
        snapshots: &mut Snapshots,
    ) -> Result<Option<Bequest>> {
        let to_all = |wanted, only| Bequest { at, heir: None, wanted, only };
        Ok(match handover {
            _ if !snapshots.is_busy() => None,
            Handover::Chunk(chunk) if chunk.receiver != self.shard && handover.concerns(&self.shard) => {
                self.chunk_bequest(at, chunk, snapshots).await?
            }
            Handover::Collection(name) if snapshots.owes(name) => {
                snapshots.note_drop(name);
                Some(to_all(Wanted::Named(name.clone()), None))
            }
            // Its sharded collections stay where they are, and so have no chunk from this time.
            Handover::Database(name) => name
                .parse()
                .ok()
                .map(|all| to_all(Wanted::Matching(vec![all]), Some(Arrivals::new(at, None)))),
            _ => None,
        })
    }

    async fn chunk_bequest(
        &self,
        at: Timestamp,
        chunk: &ChunkMove,
        snapshots: &mut Snapshots,
    ) -> Result<Option<Bequest>> {
        snapshots.note_departure(&Key(chunk.collection.clone()), &Key(chunk.max.clone()));
        let Some(router) = self.stream.deployment.router() else { return Ok(None) };
        let name = router.collection_name(&chunk.collection, at).await?;
        Ok(name.filter(|name| snapshots.owes(name)).map(|name| Bequest {
            at,
            heir: Some(chunk.receiver.clone()),
            wanted: Wanted::Named(name),
            only: Some(Arrivals::new(chunk.since, Some(Key(chunk.max.clone())))),
        }))
    }

    async fn wait(&self, purpose: &str, awaited: impl Fn(&Register) -> Option<&str>) -> Result<()> {
        let mut reminder = LogThrottle::default();
        loop {
            match timeout(WAIT_WORTH_A_WARNING, self.board.wait_for(|register| awaited(register).is_none()))
                .await
            {
                Ok(waited) => {
                    if reminder.clear() {
                        info!(code = %Code::ShardRecovered, "no other shard holds this one up any more");
                    }
                    return waited;
                }
                Err(_) if reminder.is_due() => self.board.look(|register| {
                    warn!(
                        code = %Code::TaskWaitsForShard,
                        "waiting for shard {:?} {purpose}; `optail status` shows its owner",
                        awaited(register).unwrap_or_default()
                    );
                })?,
                Err(_) => {}
            }
        }
    }
}
