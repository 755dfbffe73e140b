//! Reads documents by their ids.

use bson::{RawDocumentBuf, cstr, rawbson, rawdoc};

use super::scanner::{ServerScanner, Target, matching};
use crate::mongo::Reply;
use crate::raw::{DocumentBuf, Value};
use crate::snapshot::collections::ScanError;
use crate::state::Id;

/// Returns the documents of as many of the first `ids` as fit one reply, and how many ids that is. `owned` is a filter
/// by shard key.
pub async fn read_by_ids(
    scanner: &ServerScanner,
    target: Target<'_>,
    mut ids: &[Id],
    owned: Option<RawDocumentBuf>,
) -> Result<(Reply, usize), ScanError> {
    while !ids.is_empty() {
        let list = DocumentBuf::list(ids.iter().map(Id::value));
        let any_of = RawDocumentBuf::from_bytes(
            DocumentBuf::of("$in", Value::array(list.view())).view().bytes().to_vec(),
        );
        let mut filter = rawdoc! { "_id": any_of.map_err(|error| scanner.server.unexpected_reply(error))? };
        let mut find = target.find_all(i32::MAX as u32 - 1);
        match owned.clone() {
            Some(owned) => {
                filter.append(cstr!("$and"), rawbson!([owned]));
                matching(&mut find, filter);
            }
            None => find.append(cstr!("filter"), filter),
        }
        let reply = scanner.query(target, find).await?;
        if !reply.is_cut_short() {
            return Ok((reply, ids.len()));
        }
        ids = &ids[..ids.len() / 2];
    }
    Err(scanner
        .server
        .unexpected_reply("the documents with one _id add up to more than one reply holds")
        .into())
}
