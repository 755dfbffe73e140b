//! Snapshots through `mongos` alone, which shows no open transaction.

use anyhow::Result;
use bson::{Document, doc};
use xtask::Wait;
use xtask::servers::ClusterPlan;

use super::*;
use crate::replica::Replica;

fn in_transaction(stream: &Stream, filter: Document, updates: &[Document]) -> Result<()> {
    let mut session = stream.items.client().start_session().wait()?;
    session.start_transaction().wait()?;
    for update in updates {
        stream.items.update_many(filter.clone(), update.clone()).session(&mut session).wait()?;
    }
    Ok(session.commit_transaction().wait()?)
}

#[test]
fn a_document_is_not_shown_as_a_transaction_leaves_it_whose_events_come_later() -> Result<()> {
    let cluster = ClusterPlan::of(2).start()?;
    let stream = Stream::through(&cluster, &cluster.uri())?.with_snapshot().with(&CHANGE_STREAM);
    cluster.shard_by_ranges(&stream.namespace(), doc! { "_id": 1 }, &[doc! { "_id": 5 }])?;
    stream.insert(0..10)?;
    let replica = Replica::before_the_stream(&stream.items)?;
    let hold_commits = |mode: &str| {
        let failpoint = doc! { "configureFailPoint": "hangBeforeCommitingTxn", "mode": mode };
        cluster.shards.iter().try_for_each(|shard| shard.admin(failpoint.clone()).map(drop))
    };
    hold_commits("alwaysOn")?;
    let mut run = std::thread::scope(|scope| {
        let committing = scope.spawn(|| {
            in_transaction(&stream, doc! { "_id": { "$in": [2, 7] } }, &[doc! { "$inc": { "n": 1 } }])
        });
        let held = || {
            let entered =
                doc! { "waitForFailPoint": "hangBeforeCommitingTxn", "timesEntered": 1, "maxTimeMS": 60_000 };
            cluster.shards.iter().try_for_each(|shard| shard.admin(entered.clone()).map(drop))?;
            let mut run = stream.optail.start(&[])?;
            run.wait_for("snapshot-slows-stream", &[]).map(|_| run)
        };
        let run = held();
        hold_commits("off")?;
        committing.join().expect("the transaction does not panic").and(run)
    })?;
    run.wait_for("snapshot-complete", &[])?;
    replica.check(&run.wait_for_events(12)?, &stream.items)
}

#[test]
fn a_document_that_transactions_change_without_pause_does_not_hold_the_snapshot_up() -> Result<()> {
    let stream = Stream::through(&CLUSTER, &CLUSTER.uri())?.with_snapshot().with(&CHANGE_STREAM);
    stream.insert(0..10)?;
    // The second has no net effect, as when an application takes a lock.
    let write = || {
        in_transaction(&stream, doc! { "_id": 3 }, &[doc! { "$inc": { "n": 1 } }])?;
        in_transaction(
            &stream,
            doc! { "_id": 6 },
            &[doc! { "$set": { "lock": 1 } }, doc! { "$unset": { "lock": 1 } }],
        )
    };
    let events = while_repeating(write, || stream.optail.catch_up(&[])?.events())?;
    assert_eq!(distinct(ids(&snapshot_events(&events))), numbers(0..10));
    Ok(())
}
