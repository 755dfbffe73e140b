//! Shards that are idle, down, slow to commit, new or gone.

use anyhow::{Context, Result};
use bson::{Document, doc};
use xtask::daemon::time_flag;
use xtask::pool::Pool;
use xtask::servers::{Cluster, ClusterPlan, ReplicaSet, ReplicaSetPlan};
use xtask::{Wait, wait_until};

use crate::fixtures::*;
use crate::short_oplog::{roll_over, short_oplog};

/// Negative keys are on `s0`, and the others on `s1`.
fn on_two_shards(plan: ClusterPlan) -> Result<(Cluster, Stream)> {
    let cluster = plan.start()?;
    let stream = Stream::through(&cluster, &cluster.uri())?;
    cluster.shard_by_ranges(&stream.namespace(), doc! { "k": 1 }, &[doc! { "k": 0 }])?;
    Ok((cluster, stream))
}

fn insert(stream: &Stream, id: i32, k: i32) -> Result<()> {
    Ok(stream.items.insert_one(doc! { "_id": id, "k": k }).wait().map(drop)?)
}

fn count_entries(replica_set: &ReplicaSet, filter: Document) -> Result<i32> {
    Ok(replica_set.command("local", doc! { "count": "oplog.rs", "query": filter })?.get_i32("n")?)
}

#[test]
fn idle_shards_log_a_noop_only_for_an_event_that_waits() -> Result<()> {
    let (cluster, stream) = on_two_shards(ClusterPlan::of(2))?;
    for replica_set in cluster.shards.iter().chain([&cluster.config]) {
        replica_set.admin(doc! { "setParameter": 1, "writePeriodicNoops": false })?;
    }
    let unfiltered = stream.optail.on_another_host()?.with_variable("OPTAIL_INCLUDE", "");
    for (id, optail) in (0..).zip([&stream.optail, &unfiltered]) {
        let mut run = optail.start(&["--from", "now"])?;
        insert(&stream, id, -1)?;
        assert_eq!(ids(&run.wait_for_events(1)?), [i64::from(id)]);

        let noops = || count_entries(&cluster.shards[1], doc! { "op": "n" });
        let (before, began) = (noops()?, cluster.shards[0].mark()?.time);
        wait_until("seconds of noops and unwatched writes on the other shard", || {
            cluster.shards[0].collection("config", "unwatched").insert_one(doc! {}).wait()?;
            Ok(cluster.shards[0].mark()?.time > began + 1)
        })?;
        assert_eq!(noops()?, before);
        run.stop()?;
    }
    insert(&stream, 2, 1)?;
    assert_eq!(ids(&stream.optail.catch_up(&[])?.events()?), [1, 2], "--until does not wait for one either");
    Ok(())
}

#[test]
#[ignore = "full tier: it is among the slowest"]
fn a_shard_that_is_down_holds_back_what_followed_its_chunk_to_another() -> Result<()> {
    let (mut cluster, stream) = on_two_shards(ClusterPlan::of(2))?;
    let mut run = stream.optail.start(&[])?;
    insert(&stream, 0, -1)?;
    run.wait_for_events(1)?;
    run.freeze()?;
    // These writes complete the `getMore` requests that the daemon has already sent.
    for id in 1..5 {
        insert(&stream, id, -1)?;
    }
    let set =
        |v: i32| stream.items.update_one(doc! { "_id": 0, "k": -1 }, doc! { "$set": { "v": v } }).wait();
    set(1)?;
    cluster.admin(
        doc! { "moveChunk": stream.namespace(), "find": { "k": -1 }, "to": "s1", "_waitForDelete": true },
    )?;
    set(2)?;
    cluster.shards[0].members[0].kill();
    run.thaw()?;
    run.wait_for("shard-stalled", &[r#""s0""#])?;
    run.wait_for("mongodb-unreachable", &[r#""s0""#])?;
    assert!(!operations(&run.events()?).contains(&"update"));

    cluster.shards[0].members[0].revive()?;
    let events = run.wait_for_events(7)?;
    assert_eq!(
        Vec::from_iter(events[5..].iter().map(|event| &event["updateDescription"]["updatedFields"]["v"])),
        [1, 2]
    );
    run.stop()?;
    assert_eq!(stream.optail.catch_up(&[])?.output()?, "");
    Ok(())
}

#[test]
fn a_delete_is_pulled_forward_from_a_shard_that_has_only_prepared_it_long_ago() -> Result<()> {
    let (cluster, stream) = on_two_shards(ClusterPlan::of(2))?;
    insert(&stream, 1, -1)?;
    let hold_commit = |shard: usize, mode: &str| {
        cluster.shards[shard].admin(doc! { "configureFailPoint": "hangBeforeCommitingTxn", "mode": mode })
    };
    let logged = |shard: usize, step: &str, count| {
        wait_until("a step of the commit", || {
            Ok(count_entries(&cluster.shards[shard], doc! { step: { "$exists": true } })? == count)
        })
    };
    let [prepares, commits] = ["o.prepare", "o.commitTransaction"];
    let earlier =
        |shard: usize, step: &str| count_entries(&cluster.shards[shard], doc! { step: { "$exists": true } });
    let (donor_prepares, donor_commits, recipient_commits) =
        (earlier(0, prepares)?, earlier(0, commits)?, earlier(1, commits)?);
    hold_commit(0, "alwaysOn")?;
    hold_commit(1, "alwaysOn")?;
    let items = stream.items.clone();
    let change = std::thread::spawn(move || {
        items.update_one(doc! { "_id": 1, "k": -1 }, doc! { "$set": { "k": 1 } }).wait()
    });
    logged(0, prepares, donor_prepares + 1)?;

    // Further than a stream with no checkpoint would look back.
    let prepared = cluster.mark()?;
    wait_until("the prepare to grow old", || Ok(cluster.mark()?.time > prepared.time + 17))?;
    assert_eq!(operations(&stream.optail.catch_up(&[])?.events()?), ["insert"]);

    hold_commit(1, "off")?;
    logged(1, commits, recipient_commits + 1)?;
    let [delete, insert] = &stream.optail.catch_up(&[])?.events()?[..] else { panic!("expected two events") };
    assert_eq!([&delete["operationType"], &insert["operationType"]], ["delete", "insert"]);
    assert_eq!([&delete["documentKey"]["k"], &insert["documentKey"]["k"]], [-1, 1]);
    assert_eq!((&delete["clusterTime"], &delete["lsid"]), (&insert["clusterTime"], &insert["lsid"]));
    assert!(delete["_id"].as_str() < insert["_id"].as_str());

    hold_commit(0, "off")?;
    logged(0, commits, donor_commits + 1)?;
    change.join().ok().context("the writer panicked")??;
    assert_eq!(stream.optail.catch_up(&[])?.output()?, "", "the delete does not come again");
    Ok(())
}

#[test]
#[ignore = "full tier: it is among the slowest"]
fn shards_that_come_and_go_while_it_is_stopped_are_read_unless_they_have_vanished() -> Result<()> {
    let (mut cluster, stream) = on_two_shards(ClusterPlan::of(2))?;
    let start = time_flag(cluster.mark()?);
    let [unlucky, skipping] = [stream.optail.on_another_host()?, stream.optail.on_another_host()?];
    for optail in [&stream.optail, &unlucky, &skipping] {
        optail.catch_up(&[])?;
    }
    insert(&stream, 0, 1)?;
    cluster.add_shard()?;
    cluster.drain_shard("s1", "s2")?;
    cluster.remove_shard("s1")?;
    insert(&stream, 1, 1)?;

    let run = stream
        .optail
        .catch_up(&[])?
        .reports("shard-added", &[r#""s2""#])?
        .reports("shard-removed", &[r#""s1""#])?;
    assert_eq!(ids(&run.events()?), [0, 1]);
    let shown = shown_checkpoint(&stream.optail)?;
    assert_eq!(
        Vec::from_iter((0..4).filter_map(|replica_set| shown["sets"][replica_set]["shard"].as_str())),
        ["config", "s0", "s2"]
    );

    let new = || stream.optail.on_another_host();
    new()?.spawn(&["--from", &start])?.fails_with(3, "history-lost", &["removed"])?;
    assert_eq!(ids(&new()?.catch_up(&["--from", "earliest"])?.events()?), [1]);

    cluster.shards[1].members[0].kill();
    insert(&stream, 2, -1)?;
    assert_eq!(ids(&stream.optail.catch_up(&[])?.events()?), [2], "a retired shard is not missed");
    let [stopped, skipped] =
        [unlucky.spawn(&[])?, skipping.spawn(&["--on-history-lost", "skip", "--until", "now"])?];
    assert_eq!(stopped.fails_with(3, "history-lost", &[r#""s1""#])?.output()?, "");
    assert_eq!(ids(&skipped.exits_with(0)?.reports("stopped", &["gaps skipped: 1"])?.events()?), [1, 2]);
    let snapshotted = unlucky.catch_up(&["--on-history-lost", "snapshot"])?.events()?;
    assert_eq!(distinct(ids(&snapshot_events(&snapshotted))), [0, 1, 2]);
    Ok(())
}

#[test]
#[ignore = "full tier: it is among the slowest"]
fn history_that_one_shard_has_lost_names_it_and_follows_the_policy() -> Result<()> {
    let ReplicaSetPlan { oplog_megabytes, options, .. } = short_oplog(1);
    let (cluster, stream) = on_two_shards(ClusterPlan { oplog_megabytes, options, ..ClusterPlan::of(2) })?;
    let snapshotting = stream.optail.on_another_host()?;
    stream.optail.catch_up(&[])?;
    snapshotting.catch_up(&[])?;
    let to_kafka = stream.optail.clone().with(&["--kafka", &BROKER.address(), "--key", "id"]);
    let mut pool = Pool::new(&to_kafka, &cluster.uri(), "shards");
    pool.add(&[])?;
    pool.wait_for_spread(&[2])?;
    pool.stop()?;
    insert(&stream, 0, -1)?;
    insert(&stream, 1, 1)?;
    roll_over(&cluster.shards[1], &cluster.shards[1].members[0])?;

    stream.optail.spawn(&[])?.fails_with(3, "history-lost", &[r#""s1""#])?;
    assert_eq!(ids(&stream.optail.catch_up(&["--on-history-lost", "skip"])?.events()?), [0]);
    assert_eq!(
        distinct(ids(&snapshot_events(
            &snapshotting.catch_up(&["--on-history-lost", "snapshot"])?.events()?
        ))),
        [0, 1]
    );

    // In a pool, only that shard gets a new snapshot.
    pool.outsider()?.spawn(&[])?.fails_with(3, "history-lost", &[r#""s1""#])?;
    let daemon = pool.add(&["--on-history-lost", "snapshot"])?;
    pool.run(daemon)?.wait_for("snapshot-complete", &[])?;
    pool.wait_until_past(cluster.mark()?)?;
    let events = topic_events(&stream.topic())?;
    assert_eq!((events.len(), ids(&snapshot_events(&events))), (2, vec![1]));
    Ok(())
}

#[test]
fn a_checkpoint_belongs_to_its_cluster_and_can_be_moved_there() -> Result<()> {
    let stream = Stream::through(&CLUSTER, &CLUSTER.uri())?;
    CLUSTER.shard_by_ranges(&stream.namespace(), doc! { "k": 1 }, &[doc! { "k": 0 }])?;
    (0..4).try_for_each(|id| insert(&stream, id, id % 2 - 1))?;
    let events = stream.optail.catch_up(&[])?.events()?;
    for other in [REPLICA_SET.uri(), CLUSTER.config.uri(), CLUSTER.shards[0].uri()] {
        stream.optail.spawn(&["--uri", &other])?.fails_with(3, "deployment-mismatch", &[])?;
    }
    stream.optail.checkpoint(&["set", events[1]["_id"].as_str().context("no id")?])?.exits_with(0)?;
    assert_eq!(stream.optail.catch_up(&[])?.events()?, events[2..]);

    insert(&stream, 4, 1)?;
    stream.optail.checkpoint(&["set", "now"])?.exits_with(0)?;
    insert(&stream, 5, -1)?;
    assert_eq!(ids(&stream.optail.catch_up(&[])?.events()?), [5]);
    Ok(())
}

#[test]
fn replies_beyond_a_shards_share_of_memory_are_cut_and_nothing_is_lost() -> Result<()> {
    let stream = Stream::through(&CLUSTER, &CLUSTER.uri())?;
    CLUSTER.shard(&stream.namespace(), doc! { "_id": 1 })?;
    stream.insert_padded(0..40, 1 << 20)?;
    stream.insert(40..5000)?;
    assert_eq!(ids(&stream.optail.catch_up(&[])?.events()?), numbers(0..5000));
    Ok(())
}
