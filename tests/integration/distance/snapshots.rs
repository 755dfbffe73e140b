use anyhow::Result;
use bson::doc;
use xtask::Wait;

use super::{FAR, Link};
use crate::fixtures::*;

const PAGE_REQUEST: &[&str] = &["find", "atClusterTime", "hint"];

#[test]
fn a_small_collection_takes_one_read_for_its_greatest_id_and_one_for_the_rest() -> Result<()> {
    let link = Link::to(&REPLICA_SET)?;
    let stream = link.stream(&REPLICA_SET)?.with_snapshot();
    for number in 0..20 {
        let documents = (0..100).map(|id| doc! { "_id": 100 * number + id });
        REPLICA_SET.collection(&stream.name, &format!("items{number}")).insert_many(documents).wait()?;
    }
    link.count(FAR, PAGE_REQUEST);
    let mut found = ids(&stream.optail.catch_up(&[])?.events()?);
    found.sort_unstable();
    assert_eq!((found, link.counted()), (numbers(0..2000), 2 * 20));
    Ok(())
}

/// The planning sees only the last document, which is small. So a page asks for more than a reply can hold.
#[test]
fn a_page_that_the_server_cuts_short_does_not_end_its_range() -> Result<()> {
    let link = Link::to(&REPLICA_SET)?;
    let stream = link.stream(&REPLICA_SET)?.with_snapshot().with(&["--snapshot-scan", "ranges"]);
    stream.insert_padded(0..20, 1 << 20)?;
    stream.insert(20..21)?;
    link.count(FAR, PAGE_REQUEST);
    let mut found = ids(&stream.optail.catch_up(&[])?.events()?);
    found.sort_unstable();
    assert_eq!((found, link.counted()), (numbers(0..21), 3));
    Ok(())
}
