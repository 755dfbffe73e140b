//! What can be read besides the tails: earlier entries, images and documents.

use bson::{RawDocumentBuf, doc};

use super::{Panel, Topology};
use crate::checkpoint::Standing;
use crate::code::Code;
use crate::event::Timestamp;
use crate::failure::{Failure, Result};
use crate::source::start::freshest;

pub struct Archive<'a> {
    /// One for each shard.
    pub panels: Vec<Panel>,
    pub(super) topology: &'a Topology,
}

impl Archive<'_> {
    /// For each shard, its steps of two-phase commits from `since` up to its standing, without their operations.
    pub async fn commit_steps(
        &self,
        since: Timestamp,
        standings: &[Standing],
    ) -> Result<Vec<Vec<RawDocumentBuf>>> {
        let steps = ["o.prepare", "o.commitTransaction", "o.abortTransaction"];
        let mut projection = doc! { "o.applyOps": { "$slice": 0 } };
        let fields = ["ts", "op", "ns", "lsid", "txnNumber", "prevOpTime"].into_iter().chain(steps);
        projection.extend(fields.map(|field| (field.to_owned(), 1.into())));
        let ask = self.topology.ask_each(async |shard| {
            if !self.topology.publishes(shard) {
                return Ok(Vec::new());
            }
            let standing = standings.iter().find(|standing| standing.number == shard.number);
            let through = standing.map_or(since, |standing| standing.position.reached());
            let any_step = steps.map(|step| doc! { step: { "$exists": true } }).to_vec();
            let filter = doc! { "ts": { "$gte": since, "$lte": through }, "op": "c", "$or": any_step };
            let member = freshest(&shard.roster).await?.member;
            if standing.is_some_and(|it| it.position.names_entry())
                && member.newest_committed().await? < through
            {
                return Err(Failure::transient(
                    Code::MemberBehind,
                    format!("{} has yet to reach {through}", member.address()),
                    "try again",
                ));
            }
            member.scan_oplog(filter, projection.clone()).await
        });
        ask.await
    }
}
