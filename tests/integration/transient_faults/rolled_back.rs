//! A replica set that loses committed writes, as after a forced reconfiguration or a restore from a backup.

use anyhow::Result;
use bson::doc;
use xtask::servers::{MongoClient, ReplicaSet, ReplicaSetPlan};
use xtask::{Wait, wait_until};

use crate::fixtures::*;

/// Of three, by a forced reconfiguration.
pub fn leave_only_the_last_member(replica_set: &mut ReplicaSet) -> Result<()> {
    replica_set.members[..2].iter_mut().for_each(|member| member.kill());
    let survivor = &replica_set.members[2];
    let mut config = survivor.admin(doc! { "replSetGetConfig": 1 })?.get_document("config")?.clone();
    config.get_array_mut("members")?.drain(..2);
    survivor.admin(doc! { "replSetReconfig": config, "force": true })?;
    survivor.set_replicating(true)?;
    replica_set.elect(2)
}

#[test]
fn published_changes_that_mongodb_has_lost_stop_the_stream_or_invoke_its_policy() -> Result<()> {
    let mut replica_set = ReplicaSetPlan::of(3).start()?;
    let stream = Stream::on(&replica_set)?;
    let with_policy =
        |policy| anyhow::Ok(stream.optail.on_another_host()?.with(&["--on-history-lost", policy]));
    let (stopped, unfiltered) = (with_policy("snapshot")?, with_policy("stop")?.with(&["--include", "*"]));
    let daemons = [with_policy("stop")?, unfiltered, with_policy("skip")?, with_policy("snapshot")?];
    let mut runs = daemons.iter().map(|optail| optail.start(&[])).collect::<Result<Vec<_>>>()?;
    stream.insert(0..1)?;
    replica_set.mark_on_all()?;
    wait_until("each daemon to have a cursor on the member that is left", || {
        let cursors = doc! { "currentOp": 1, "appName": "optail", "op": "getmore" };
        Ok(replica_set.members[2].admin(cursors)?.get_array("inprog")?.len() == runs.len())
    })?;

    replica_set.members[2].set_replicating(false)?;
    stream.insert(1..2)?;
    runs.iter_mut().try_for_each(|run| run.wait_for_events(2).map(drop))?;
    assert_eq!(ids(&stopped.catch_up(&[])?.events()?), [0, 1]);

    leave_only_the_last_member(&mut replica_set)?;
    let items = MongoClient::at(&replica_set.members[2].uri())?.collection(&stream.name, "items");
    items.insert_one(doc! { "_id": 2 }).wait()?;
    assert_eq!(items.distinct("_id", doc! {}).wait()?, [0_i64.into(), 2.into()]);

    for mut run in runs.drain(..2) {
        run.wait_until("an error or an event", |run| {
            Ok(run.messages()?.at_level("error:").iter().next().is_some() || run.events()?.len() > 2)
        })?;
        assert_eq!(ids(&run.events()?), [0, 1]);
        run.fails_with(3, "history-rolled-back", &[])?;
    }
    assert_eq!(ids(&runs[0].wait_for_events(3)?), [0, 1, 2]);
    runs[1].wait_for("snapshot-complete", &[])?;
    assert_eq!(ids(&snapshot_events(&runs[1].events()?)), [0, 2]);
    runs.into_iter()
        .try_for_each(|run| run.reports("history-rolled-back", &[])?.reports("gap-skipped", &[]).map(drop))?;

    // A daemon that was stopped meanwhile meets the replica set as it would meet one that was restored.
    stopped.check(&[])?.exits_with(0)?;
    daemons[0].check(&[])?.exits_with(3)?;
    assert_eq!(
        ids(&snapshot_events(
            &stopped
                .catch_up(&[])?
                .reports("history-rolled-back", &[])?
                .reports("gap-skipped", &[])?
                .events()?
        )),
        [0, 2]
    );
    Ok(())
}

#[test]
fn the_policy_also_applies_to_a_replica_set_that_was_initiated_anew_but_never_to_an_older_one() -> Result<()>
{
    let stranger = REPLICA_SET.uri();
    let mut replica_set = ReplicaSetPlan::of(1).start()?;
    let mut stream = Stream::on(&replica_set)?;
    stream.optail = stream.optail.with_variable("OPTAIL_ON_HISTORY_LOST", "snapshot");
    let stopped = stream.optail.on_another_host()?;
    let mut snapshotting = stream.optail.start(&[])?;
    let mut skipping = stream.optail.on_another_host()?.start(&["--on-history-lost", "skip"])?;
    // A replica set's id holds its creation time in whole seconds, and the other one must be older than the checkpoint.
    let next_second = REPLICA_SET.mark()?.time + 1;
    wait_until("the next second", || Ok(replica_set.mark()?.time >= next_second))?;
    stream.insert(0..2)?;
    stopped.catch_up(&[])?;
    snapshotting.wait_for_events(2)?;
    skipping.wait_for_events(2)?;
    stopped.spawn(&["--uri", &stranger])?.fails_with(3, "deployment-mismatch", &[])?;

    replica_set.members[0].wipe()?;
    replica_set.members[0].revive()?;
    replica_set.initiate(doc! { "members": [{ "_id": 0, "host": replica_set.members[0].address() }] })?;
    snapshotting.wait_for("snapshot-complete", &[])?;
    let items = MongoClient::at(&replica_set.members[0].uri())?.collection(&stream.name, "items");
    items.insert_one(doc! { "_id": 7 }).wait()?;
    // After its snapshot, the stream tells that the collection of the first two documents is gone.
    let expected: [&[_]; 2] = [&["insert", "insert", "drop", "insert"], &["insert"; 3]];
    for (mut run, expected) in [snapshotting, skipping].into_iter().zip(expected) {
        let mut events = run.wait_for_events(expected.len())?;
        assert_eq!(operations(&events), expected);
        events.retain(|event| event["operationType"] == "insert");
        assert_eq!(ids(&events), [0, 1, 7]);
        run.reports("gap-skipped", &["restored"])?;
    }

    stopped.spawn(&["--on-history-lost", "stop"])?.fails_with(
        3,
        "deployment-mismatch",
        &["restored", "--on-history-lost snapshot"],
    )?;
    assert_eq!(ids(&snapshot_events(&stopped.catch_up(&[])?.events()?)), [7]);
    Ok(())
}
