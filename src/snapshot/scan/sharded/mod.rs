//! Plans and reads the scan of a sharded collection.

mod keys;
mod plan;
mod ranges;
mod routing;

use bson::{RawDocumentBuf, cstr, rawbson, rawdoc};

use self::keys::{owned_by, raw};
use self::routing::Routing;
use super::scanner::{ServerScanner, Target, matching};
use crate::mongo::{Mongos, Reply};
use crate::raw::{DocumentBuf, Value};
use crate::snapshot::collections::ScanError;
use crate::state::{Id, Layout, ShardedStep, Sharding};

impl ServerScanner {
    fn routing<'a>(&'a self, router: &'a Mongos, target: Target<'a>) -> Routing<'a> {
        Routing { router, target, task_shard: self.task_shard.as_deref() }
    }

    /// Misses unless the collection was sharded so at that time; or if it was not, unless it was still wanted.
    pub(super) async fn confirm_sharding(
        &self,
        target: Target<'_>,
        planned: Option<&Sharding>,
    ) -> Result<(), ScanError> {
        let Some(router) = &self.router else { return Ok(()) };
        let routing = self.routing(router, target);
        let holds = routing.sharding().await?.as_ref() == planned
            && (planned.is_some() || routing.is_wanted().await?);
        if holds { Ok(()) } else { Err(ScanError::Outdated) }
    }

    pub(super) async fn read_sharded(
        &self,
        router: &Mongos,
        target: Target<'_>,
        (layout, step): (&Layout, ShardedStep),
        limit: u32,
    ) -> Result<(Option<Reply>, ShardedStep), ScanError> {
        let routing = self.routing(router, target);
        match step {
            ShardedStep::Direct { shard, natural } => {
                let owned = owned_by(&layout.sharding.key, &routing.unmoved_bounds(layout, &shard).await?);
                let (reply, natural) = self.read_natural(target, natural, Some(owned), limit).await?;
                Ok((reply, ShardedStep::Direct { shard, natural }))
            }
            ShardedStep::Range(range) => {
                let (reply, range) = self.read_keys(routing, layout, range, limit).await?;
                Ok((reply, ShardedStep::Range(range)))
            }
            ShardedStep::RereadIds(ids) => {
                let wanted = routing.wanted_bounds(layout).await?;
                self.reread_ids(
                    target,
                    ids,
                    wanted.map(|bounds| owned_by(&layout.sharding.key, &bounds)),
                    limit,
                )
                .await
            }
        }
    }

    async fn reread_ids(
        &self,
        target: Target<'_>,
        mut ids: Vec<Id>,
        wanted: Option<RawDocumentBuf>,
        limit: u32,
    ) -> Result<(Option<Reply>, ShardedStep), ScanError> {
        ids.truncate(limit as usize);
        while !ids.is_empty() {
            let list = DocumentBuf::list(ids.iter().map(Id::value));
            let mut find = target.find_all(i32::MAX as u32 - 1);
            let mut filter = rawdoc! { "_id": raw(&DocumentBuf::of("$in", Value::array(list.view()))) };
            match wanted.clone() {
                Some(wanted) => {
                    filter.append(cstr!("$and"), rawbson!([wanted]));
                    matching(&mut find, filter);
                }
                None => find.append(cstr!("filter"), filter),
            }
            let reply = self.query(target, find).await?;
            if !reply.is_cut_short() {
                return Ok((Some(reply), ShardedStep::RereadIds(ids)));
            }
            ids.truncate(ids.len() / 2);
        }
        Err(self
            .server
            .unexpected_reply("the documents with one _id add up to more than one reply holds")
            .into())
    }
}
