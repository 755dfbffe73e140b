//! Reads a range of shard keys through `mongos`.
//!
//! Many documents can have one key, in an order that changes when their chunk moves. So a read ends between two keys,
//! which a probe of the index finds first.

use bson::{RawDocumentBuf, cstr};

use super::keys::{between, crowd_order, differs_from, in_index, is_hashed, is_top, may_be_same};
use super::routing::Routing;
use crate::snapshot::{Crowd, Key, KeyRange, Layout};
use crate::source::reply::Reply;
use crate::source::snapshot::scanner::Target;
use crate::source::snapshot::{Miss, Scanner};

impl Scanner {
    pub(super) async fn read_keys(
        &self,
        routing: Routing<'_>,
        layout: &Layout,
        mut range: KeyRange,
        limit: u32,
    ) -> Result<(Option<Reply>, KeyRange), Miss> {
        let target = routing.target;
        let chunk_end = match range.chunk_end.clone() {
            Some(end) => end,
            None => {
                let Some([from, end]) = routing.next_chunk(layout, &range).await? else {
                    return Ok((None, KeyRange { from: range.to.clone(), ..range }));
                };
                range.from = from;
                end
            }
        };
        let (to, was_top) = (range.to.clone(), is_top(&range.from));
        let past = |end: Key| {
            let top_is_left =
                is_top(&end) && !was_top && !layout.sharding.key.fields().any(|(_, how)| is_hashed(how));
            KeyRange {
                chunk_end: (end != chunk_end || top_is_left).then(|| chunk_end.clone()),
                crowd: top_is_left.then(|| Crowd { end: end.clone(), after: None }),
                from: end,
                to: to.clone(),
            }
        };

        let Crowd { end, after } = match range.crowd.take() {
            Some(crowd) => crowd,
            None => {
                let (end, is_one_key) =
                    self.find_end(target, layout, [&range.from, &chunk_end], limit).await?;
                if !is_one_key {
                    let mut find = target.find_all(limit + 1);
                    between(&mut find, layout, [&range.from, &end], None);
                    let reply = self.query(target, find).await?;
                    // Its documents may be too large for one reply, or the chunk may have been split among shards.
                    if !reply.is_cut_short() && reply.documents().count() <= limit as usize {
                        return Ok((Some(reply), past(end)));
                    }
                }
                Crowd { end, after: None }
            }
        };

        let (sort, condition) = crowd_order(&layout.sharding.key, after.as_ref());
        let mut find = target.find_all(limit);
        between(&mut find, layout, [&range.from, &end], condition);
        find.append(cstr!("sort"), sort);
        find.append(cstr!("allowDiskUse"), true);
        let reply = self.query(target, find).await?;
        let mut keys = self.each(&reply, |document| Some(Key(layout.sharding.key.document_key(document))))?;
        let further = if reply.is_cut_short() || keys.len() == limit as usize {
            KeyRange {
                chunk_end: Some(chunk_end),
                crowd: Some(Crowd { end, after: keys.pop().or(after) }),
                ..range
            }
        } else {
            past(end)
        };
        Ok((Some(reply), further))
    }

    /// Where a read of about `limit` documents ends, and whether it is for the first key alone, which may have more.
    async fn find_end(
        &self,
        target: Target<'_>,
        layout: &Layout,
        [from, to]: [&Key; 2],
        limit: u32,
    ) -> Result<(Key, bool), Miss> {
        let from = in_index(&layout.index, from);
        let key_after = async |skip: u32, condition: Option<RawDocumentBuf>| {
            let mut find = target.find(1);
            between(&mut find, layout, [&from, to], condition);
            find.append(cstr!("skip"), i64::from(skip));
            find.append(cstr!("returnKey"), true);
            let reply = self.query(target, find).await?;
            Ok::<_, Miss>(self.each(&reply, |key| Some(Key(key.into())))?.pop())
        };
        match key_after(limit, None).await? {
            Some(end) if may_be_same(&end, &from) => {
                let next = key_after(0, Some(differs_from(&layout.index, &from))).await?;
                Ok((next.unwrap_or_else(|| to.clone()), true))
            }
            end => Ok((end.unwrap_or_else(|| to.clone()), false)),
        }
    }
}
