//! `--pool shards`.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use bson::{Bson, Document, doc};
use xtask::daemon::Run;
use xtask::pool::{Pool, ROOT, hold_back, task_of};
use xtask::records::{read_topic, wait_for_records};
use xtask::servers::{Cluster, ClusterPlan, MONGODB_VERSIONS};
use xtask::workload::{Writers, sharded};
use xtask::{Wait, wait_until};

use crate::fixtures::*;
use crate::replica::Replica;

fn pool_on(cluster: &Cluster, stream: &Stream) -> Pool {
    let optail = stream.optail.clone().with(&["--key", "id", "--partitions", "1"]);
    Pool::new(&optail, &cluster.uri(), "shards").with_short_session_timeout()
}

/// One document migrates between shards in every way there is, each time while the donor's task is held back.
fn a_document_keeps_its_order(cluster: &Cluster) -> Result<()> {
    let stream = Stream::through(cluster, &cluster.uri())?.to(&BROKER);
    let (name, namespace) = (&stream.name, stream.namespace());
    cluster.admin(doc! { "enableSharding": name, "primaryShard": "s0" })?;
    stream.items.insert_one(doc! { "_id": 0, "v": 0 }).wait()?;
    let mut pool = pool_on(cluster, &stream);
    pool.add(&[])?;
    pool.add(&[])?;
    pool.wait_for_spread(&[1, 1])?;

    let mut version = 0;
    let mut migrate = |donor: usize, receiver: &str, command: Document| {
        let mut write = || {
            version += 1;
            stream.items.update_one(doc! { "_id": 0 }, doc! { "$set": { "v": version } }).wait()
        };
        pool.wait_until_past(cluster.mark()?)?;
        let (receiver, holder) = (pool.owner(receiver)?, pool.owner(&format!("s{donor}"))?);
        let donor_name = format!("\"s{donor}\"");
        let timeouts = |run: &Run| run.count("mongodb-command-failed", &["MaxTimeMSExpired"]);
        let waits = |run: &Run| run.count("task-waits-for-shard", &[&donor_name, "to reach"]);
        let (timeouts_before, waits_before) = (timeouts(pool.run(holder)?)?, waits(pool.run(receiver)?)?);
        hold_back(&cluster.shards[donor], true)?;
        // A request that is already waiting is still answered.
        cluster.shards[donor].mark()?;
        pool.run(holder)?.wait_until("the hold", |run| Ok(timeouts(run)? > timeouts_before))?;
        write()?;
        cluster.admin(command.clone()).with_context(|| command.to_string())?;
        write()?;

        pool.run(receiver)?.wait_until("the receiver to wait", |run| Ok(waits(run)? > waits_before))?;
        // From outside, as the pool's own reads of that shard are refused.
        let shown = status(&stream.optail.on_another_host()?.with(&["--pool", "shards"]))?;
        let held = &shown["shards"][donor + 1];
        let holder = format!(":{}", pool.run(holder)?.process.id());
        assert!(held["owner"].as_str().is_some_and(|owner| owner.ends_with(&holder)), "{shown}");
        assert!(held["lagSeconds"].as_u64() >= Some(4), "{shown}");
        hold_back(&cluster.shards[donor], false)
    };
    migrate(0, "s1", doc! { "movePrimary": name, "to": "s1" })?;
    let is_recent = cluster.series()? >= (8, 0);
    if is_recent {
        migrate(1, "s0", doc! { "moveCollection": &namespace, "toShard": "s0" })?;
    }
    cluster.admin(doc! { "shardCollection": &namespace, "key": { "_id": 1 } })?;
    if !is_recent {
        migrate(1, "s0", doc! { "moveChunk": &namespace, "find": { "_id": 0 }, "to": "s0" })?;
    }
    let all =
        doc! { "recipientShardId": "s1", "min": { "_id": Bson::MinKey }, "max": { "_id": Bson::MaxKey } };
    migrate(
        0,
        "s1",
        doc! { "reshardCollection": &namespace, "key": { "_id": "hashed" }, "_presetReshardedChunks": [all] },
    )?;
    if is_recent {
        cluster.admin(doc! { "transitionFromDedicatedConfigServer": 1 })?;
        migrate(1, ROOT, doc! { "moveChunk": &namespace, "find": { "_id": 0 }, "to": "config" })?;
    }

    pool.wait_until_past(cluster.mark()?)?;
    let events = topic_events(&stream.topic())?;
    let versions =
        events.iter().filter_map(|event| event["updateDescription"]["updatedFields"]["v"].as_i64());
    assert_eq!(Vec::from_iter(versions), numbers(1..version + 1));
    Ok(())
}

/// Every shard donates chunks that its snapshot has yet to read, and receives others, while its task moves between
/// daemons.
fn a_snapshot_is_whole_and_exact(cluster: &Cluster, key: Document, scan: &str) -> Result<()> {
    let stream = Stream::of_accounts(cluster, key, 2000)?.with_snapshot().to(&BROKER);
    let stream = stream.with(&["--snapshot-scan", scan]);
    let stream = Stream { optail: stream.optail.with_variable("OPTAIL_SNAPSHOT_RATE", "400"), ..stream };
    let replica = Replica::before_the_stream(&stream.items)?;
    let mut pool = pool_on(cluster, &stream);
    let first = pool.add(&[])?;
    pool.run(first)?.wait_for("stream-started", &[&task_of("s1")])?;
    let writers = Writers::start(&stream.items, &[sharded::single_write], seed()?);
    let mover = Writers::start(&stream.items, &[sharded::move_a_chunk], seed()?);
    wait_for_records(&BROKER, &stream.topic(), 400)?;
    let second = pool.add(&[])?;
    pool.wait_for_spread(&[1, 1])?;
    pool.drain(first)?;
    pool.run(second)?.wait_for("snapshot-collection-resumed", &[])?;
    drop(mover);
    pool.run(second)?.wait_for("snapshot-complete", &[])?;
    assert_eq!(pool.outsider()?.verify(&["--snapshot-rate", "100000"])?.exits_with(0)?.output()?, "");
    drop(writers);
    pool.wait_until_past(cluster.mark()?)?;
    replica.in_order_per_document().check(&topic_events(&stream.topic())?, &stream.items)
}

/// When a document moves to another shard, a lone daemon publishes its delete early, before the insert, and a pool does
/// not. Each must finish a move that the other began.
fn a_half_committed_move_outlasts_a_change_of_mode(cluster: &Cluster) -> Result<()> {
    let stream = Stream::through(cluster, &cluster.uri())?.to(&BROKER).with(&["--partitions", "1"]);
    cluster.shard_by_ranges(&stream.namespace(), doc! { "k": 1 }, &[doc! { "k": 0 }])?;
    stream.items.insert_many([0, 1].map(|id| doc! { "_id": id, "k": -1 })).wait()?;
    let hold_commit = |mode: &str| {
        cluster.shards[0].admin(doc! { "configureFailPoint": "hangBeforeCommitingTxn", "mode": mode })
    };
    let mut pool = Pool::new(&stream.optail.clone().with(&["--key", "id"]), &cluster.uri(), "shards");
    // Until a pool has split the stream, it orders a document's move as a lone daemon does.
    let first = pool.add(&[])?;
    pool.run(first)?.wait_for("stream-started", &[&task_of("s1")])?;
    pool.wait_until_past(cluster.mark()?)?;
    pool.stop()?;
    let mut publish = |is_pool: bool| {
        if !is_pool {
            return stream.optail.catch_up(&[]).map(drop);
        }
        pool.add(&[])?;
        pool.wait_until_past(cluster.mark()?)?;
        pool.stop()
    };
    for (id, is_pool_first) in [(0, true), (1, false)] {
        hold_commit("alwaysOn")?;
        let items = stream.items.clone();
        let change = std::thread::spawn(move || {
            items.update_one(doc! { "_id": id, "k": -1 }, doc! { "$set": { "k": 1 } }).wait()
        });
        let on_receiver = cluster.shards[1].collection(&stream.name, "items");
        wait_until("the insert to commit", || {
            Ok(on_receiver.find_one(doc! { "_id": id }).wait()?.is_some())
        })?;
        publish(is_pool_first)?;
        hold_commit("off")?;
        change.join().ok().context("the writer panicked")??;
        wait_until("the delete to commit", || {
            Ok(cluster.shards[0]
                .collection(&stream.name, "items")
                .find_one(doc! { "_id": id })
                .wait()?
                .is_none())
        })?;
        publish(!is_pool_first)?;
    }
    let events = topic_events(&stream.topic())?;
    assert_eq!(operations(&events[2..]), ["insert", "delete", "delete", "insert"]);
    assert_eq!(ids(&events), [0, 1, 0, 0, 1, 1]);
    Ok(())
}

fn through_migrations_on(version: &'static str, key: Document, scan: &str) -> Result<()> {
    let cluster = ClusterPlan { version, ..ClusterPlan::of(2) }.start()?;
    a_snapshot_is_whole_and_exact(&cluster, key, scan)?;
    a_half_committed_move_outlasts_a_change_of_mode(&cluster)?;
    a_document_keeps_its_order(&cluster)
}

#[test]
#[ignore = "full tier: another version of MongoDB"]
fn through_migrations_on_6_0() -> Result<()> {
    through_migrations_on(MONGODB_VERSIONS[1], doc! { "k": "hashed" }, "natural")
}

#[test]
fn through_migrations_on_8_0() -> Result<()> {
    through_migrations_on(MONGODB_VERSIONS[3], doc! { "k": 1 }, "ranges")
}

#[test]
fn tasks_follow_the_weights_and_the_shards_that_come_and_go() -> Result<()> {
    let mut cluster = ClusterPlan::of(3).start()?;
    let stream = Stream::through(&cluster, &cluster.uri())?.to(&BROKER);
    cluster.shard_by_ranges(
        &stream.namespace(),
        doc! { "_id": 1 },
        &[doc! { "_id": 10 }, doc! { "_id": 20 }],
    )?;
    let mut pool = pool_on(&cluster, &stream);
    let light = pool.add(&[])?;
    pool.wait_for_spread(&[3])?;
    let heavy = pool.add(&["--pool-weight", "3"])?;
    pool.wait_for_spread(&[1, 2])?;
    cluster.add_shard()?;
    pool.wait_for_spread(&[1, 3])?;
    assert_eq!(pool.spread()?, [1, 3]);
    let kept = pool.tasks(light)?.into_iter().find(|task| task.starts_with('s')).context("it has a shard")?;
    let releases = pool.run(light)?.count("task-released", &[&task_of(&kept)])?;
    assert_eq!(releases, 0, "only those that must move are paused: {}", pool.logs());

    stream.insert(0..30)?;
    cluster.drain_shard("s1", "s3")?;
    stream.items.update_many(doc! {}, doc! { "$set": { "v": 1 } }).wait()?;
    cluster.remove_shard("s1")?;
    pool.wait_until_past(cluster.mark()?)?;
    let tasks = |pool: &Pool| anyhow::Ok(&pool.tasks(light)? | &pool.tasks(heavy)?);
    pool.wait_for("the task to retire", |pool| Ok((!tasks(pool)?.contains("s1")).then_some(())))?;
    let checkpoints = read_topic(&BROKER, &stream.checkpoint_topic())?;
    let last =
        checkpoints.iter().rfind(|record| record.key == "/shard/s1").context("it has a final checkpoint")?;
    assert_eq!(
        last.event()?["sets"].as_object().map(|replica_sets| Vec::from_iter(replica_sets.keys().cloned())),
        Some(vec!["cfg".into()])
    );

    // The retired shard is not missed, and its slot is used again.
    cluster.shards[1].members[0].kill();
    cluster.add_shard()?;
    cluster.move_chunk(&stream.namespace(), doc! { "_id": 10 }, "s4")?;
    stream.items.delete_many(doc! {}).wait()?;
    pool.wait_until_past(cluster.mark()?)?;
    assert!(BROKER.topics()?.contains(&(format!("{}-pool", stream.name), 4)));
    let events = topic_events(&stream.topic())?;
    for id in 0..30 {
        let own = Vec::from_iter(events.iter().filter(|event| event["documentKey"]["_id"] == id).cloned());
        assert_eq!(operations(&own), ["insert", "update", "delete"], "{id}");
    }
    Ok(())
}

#[test]
fn any_daemon_takes_a_request_for_a_snapshot_and_each_document_is_snapshotted_once() -> Result<()> {
    let stream = Stream::through(&CLUSTER, &CLUSTER.uri())?.to(&BROKER);
    CLUSTER.shard_by_ranges(&stream.namespace(), doc! { "_id": 1 }, &[doc! { "_id": 5 }])?;
    stream.insert(0..10)?;
    CLUSTER.collection(&stream.name, "loose").insert_one(doc! { "_id": 10 }).wait()?;
    let optail = stream.optail.clone().with(&["--from", "now", "--topic", &stream.topic()]);
    let mut pool = Pool::new(&optail, &CLUSTER.uri(), "shards");
    pool.add(&[])?;
    let second = pool.add(&[])?;
    pool.wait_for_spread(&[1, 1])?;

    pool.daemons[second].0.snapshot(&["no.such"])?.exits_with(2)?;
    pool.daemons[second]
        .0
        .snapshot(&[&stream.name])?
        .exits_with(0)?
        .reports("snapshot-requested", &["collections: 2"])?;
    pool.run(second)?.wait_for("snapshot-complete", &[])?;
    let mut snapshotted = ids(&snapshot_events(&topic_events(&stream.topic())?));
    snapshotted.sort_unstable();
    assert_eq!(snapshotted, numbers(0..11));
    wait_until("the request to be removed from the checkpoint topic", || {
        let records = read_topic(&BROKER, &stream.checkpoint_topic())?;
        Ok(records
            .iter()
            .rfind(|record| record.key.starts_with("/snapshot/"))
            .is_some_and(|it| it.value.is_empty()))
    })?;

    // A standby pool merges the tasks into one again, and repeats no snapshot.
    pool.stop()?;
    stream.insert(11..12)?;
    let standby = pool.add(&["--pool", "standby"])?;
    pool.run(standby)?.wait_for("stream-started", &[r#""s0""#, r#""s1""#])?;
    pool.wait_until_past(CLUSTER.mark()?)?;
    assert_eq!(ids(&topic_events(&stream.topic())?[11..]), [11]);
    Ok(())
}

#[test]
fn a_document_that_leaves_a_migrated_chunk_before_its_snapshot_begins_is_included() -> Result<()> {
    let stream = Stream::through(&CLUSTER, &CLUSTER.uri())?.with_snapshot().to(&BROKER);
    // s0 is busy with `items`, and s1 with `later`.
    CLUSTER.shard_by_ranges(&stream.namespace(), doc! { "k": 1 }, &[doc! { "k": 1000 }])?;
    CLUSTER.shard_by_ranges(&format!("{}.later", stream.name), doc! { "k": 1 }, &[doc! { "k": 0 }])?;
    let documents = || (0..300).map(|id| doc! { "_id": id, "k": id });
    stream.items.insert_many(documents()).wait()?;
    CLUSTER.collection(&stream.name, "later").insert_many(documents()).wait()?;
    let replica = Replica::before_the_stream(&stream.items)?;
    let mut pool = pool_on(&CLUSTER, &stream);
    let slow = pool.add(&["--snapshot-parallelism", "1", "--snapshot-rate", "1"])?;
    pool.run(slow)?.wait_for("snapshot-collection-started", &[&format!("\"{}.later\"", stream.name)])?;

    CLUSTER.move_chunk(&stream.namespace(), doc! { "k": 0 }, "s1")?;
    stream.items.update_one(doc! { "_id": 299, "k": 299 }, doc! { "$set": { "k": 2000 } }).wait()?;
    pool.wait_until_past(CLUSTER.mark()?)?;
    pool.stop()?;
    let fast = pool.add(&[])?;
    pool.run(fast)?.wait_for("snapshot-complete", &[])?;
    replica.in_order_per_document().check(&topic_events(&stream.topic())?, &stream.items)?;

    // Only one shard tells of a rename, but each must snapshot its part under the new name.
    CLUSTER.move_chunk(&stream.namespace(), doc! { "k": 0 }, "s0")?;
    CLUSTER
        .admin(doc! { "renameCollection": stream.namespace(), "to": format!("{}.renamed", stream.name) })?;
    let renamed = stream.topic().replace("items", "renamed");
    let snapshotted = || topic_events(&renamed).map(|events| ids(&snapshot_events(&events)));
    pool.wait_for("the snapshot", |_| Ok((distinct(snapshotted()?) == numbers(0..300)).then_some(())))?;
    pool.wait_until_past(CLUSTER.mark()?)?;
    assert_eq!(snapshotted()?.len(), 300);
    Ok(())
}

#[test]
fn a_shard_key_other_than_id_needs_a_choice_of_record_key() -> Result<()> {
    let stream = Stream::through(&CLUSTER, &CLUSTER.uri())?.to(&BROKER).with(&["--pool", "shards"]);
    let mut run = stream.optail.spawn(&[])?;
    run.wait_for("stream-started", &[&task_of("s0")])?;
    CLUSTER.shard(&stream.namespace(), doc! { "k": 1 })?;
    let facts = ["--pool shards", &stream.namespace(), "order", "--key document-key"];
    run.fails_with(2, "pool-key-required", &facts)?;
    stream.optail.spawn(&[])?.fails_with(2, "pool-key-required", &facts)?;

    stream.items.insert_one(doc! { "_id": 1, "k": 2 }).wait()?;
    let _run = stream.optail.spawn(&["--key", "document-key"])?;
    let keys =
        BTreeSet::from_iter(wait_for_records(&BROKER, &stream.topic(), 1)?.into_iter().map(|it| it.key));
    assert_eq!(keys, [r#"{"k":2,"_id":1}"#.to_owned()].into());
    Ok(())
}
