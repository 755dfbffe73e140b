//! `--from`, `--until` and the `checkpoint` commands.

use anyhow::Result;
use bson::{Bson, DateTime, doc};
use futures_util::TryStreamExt;
use xtask::Wait;
use xtask::daemon::time_flag;
use xtask::servers::ReplicaSetPlan;

use crate::fixtures::*;

#[test]
fn from_takes_every_form_of_position() -> Result<()> {
    let stream = Stream::new()?;
    let mut changes = stream.items.aggregate([doc! { "$changeStream": {} }]).wait()?;
    for id in 0..3 {
        stream.insert(id..id + 1)?;
    }
    changes.try_next().wait()?;
    let second = changes.try_next().wait()?.expect("a second event");
    let time = second.get_timestamp("clusterTime")?;
    let from = |position: &str| stream.optail.on_another_host()?.catch_up(&["--from", position])?.events();

    let all = from("earliest")?;
    assert_eq!(ids(&all), [0, 1, 2]);
    assert_eq!(ids(&from(&time_flag(time))?), [1, 2]);
    assert_eq!(ids(&from(second.get_document("_id")?.get_str("_data")?)?), [1, 2]);
    assert_eq!(ids(&from(all[1]["_id"].as_str().unwrap())?), [2]);
    assert_eq!(from(all[0]["_id"].as_str().unwrap())?, all[1..], "an event is the same each time");
    assert!(from("now")?.is_empty());

    let whole_second = DateTime::from_millis(i64::from(time.time) * 1000).try_to_rfc3339_string()?;
    let since: Vec<_> = all
        .iter()
        .filter(|event| event["clusterTime"]["$timestamp"]["t"].as_u64() >= Some(time.time.into()))
        .collect();
    assert_eq!(Vec::from_iter(&from(&whole_second)?), since);
    Ok(())
}

#[test]
fn until_is_inclusive_and_the_next_run_goes_on_from_there() -> Result<()> {
    let stream = Stream::new()?;
    stream.insert(0..2)?;
    let insert = doc! { "insert": "items", "documents": [{ "_id": 2 }] };
    let until =
        REPLICA_SET.command(&stream.name, insert)?.get("operationTime").and_then(Bson::as_timestamp).unwrap();
    stream.insert(3..5)?;

    let first = stream.optail.spawn(&["--until", &time_flag(until)])?.exits_with(0)?;
    assert_eq!(ids(&first.events()?), [0, 1, 2]);
    let second = stream.optail.catch_up(&[])?.reports("from-ignored", &["--from"])?;
    assert_eq!(ids(&second.events()?), [3, 4]);
    Ok(())
}

#[test]
fn the_checkpoint_advances_while_watched_collections_are_quiet() -> Result<()> {
    let stream = Stream::new()?;
    let mut run = stream.optail.start(&[])?;
    REPLICA_SET.collection("unwatched", "noise").insert_one(doc! {}).wait()?;
    let written = REPLICA_SET.mark()?;

    run.wait_until("the checkpoint to move", |_| stream.optail.has_passed(written))?;
    assert!(run.stop()?.events()?.is_empty());
    Ok(())
}

#[test]
fn set_and_reset_move_the_stream_with_either_sink() -> Result<()> {
    let stream = Stream::new()?;
    stream.insert(0..4)?;
    let events = stream.optail.catch_up(&[])?.events()?;
    let second = events[1]["_id"].as_str().unwrap();

    stream.optail.checkpoint(&["set", second])?.exits_with(0)?;
    assert_eq!(stream.optail.position()?, second);
    assert_eq!(ids(&stream.optail.catch_up(&[])?.events()?), [2, 3]);
    stream.optail.checkpoint(&["reset"])?.exits_with(0)?;
    assert_eq!(ids(&stream.optail.catch_up(&[])?.events()?), [0, 1, 2, 3]);

    let topic = stream.topic();
    let optail = stream.optail.on_another_host()?.with(&["--kafka", &BROKER.address()]);
    optail.catch_up(&[])?;
    optail.checkpoint(&["set", second])?.exits_with(0)?;
    optail.on_another_host()?.catch_up(&[])?;
    optail.checkpoint(&["reset"])?.exits_with(0)?;
    optail.catch_up(&[])?;
    assert_eq!(record_ids(&xtask::records::read_topic(&BROKER, &topic)?), [0, 1, 2, 3, 2, 3, 0, 1, 2, 3]);
    Ok(())
}

#[test]
fn a_state_directory_has_one_daemon() -> Result<()> {
    let stream = Stream::new()?;
    let mut first = stream.optail.start(&[])?;
    for second in [stream.optail.spawn(&[])?, stream.optail.checkpoint(&["reset"])?] {
        second.fails_with(1, "state-directory-locked", &[])?;
    }
    stream.insert(0..1)?;
    assert_eq!(ids(&first.wait_for_events(1)?), [0]);
    Ok(())
}

#[test]
fn a_checkpoint_of_another_replica_replica_set_is_refused_until_it_is_moved() -> Result<()> {
    let stream = Stream::new()?;
    stream.optail.catch_up(&[])?;
    // It has the same replica set name, as a rebuilt one would.
    let other = ReplicaSetPlan::of(1).start()?;
    let optail = stream.optail.with(&["--uri", &other.uri()]);

    optail.spawn(&[])?.fails_with(3, "deployment-mismatch", &["checkpoint set"])?;
    optail.checkpoint(&["set", "earliest"])?.exits_with(0)?;
    other.collection(&stream.name, "items").insert_one(doc! { "_id": 9 }).wait()?;
    assert_eq!(ids(&optail.catch_up(&[])?.events()?), [9]);
    Ok(())
}

#[test]
fn a_replica_set_rebuilt_under_a_running_daemon_is_noticed() -> Result<()> {
    let mut replica_set = ReplicaSetPlan::of(1).start()?;
    let stream = Stream::on(&replica_set)?;
    let mut run = stream.optail.spawn(&[])?;
    stream.insert(0..1)?;
    run.wait_for_events(1)?;

    replica_set.members[0].wipe()?;
    replica_set.members[0].revive()?;
    replica_set.initiate(doc! { "members": [{ "_id": 0, "host": replica_set.members[0].address() }] })?;
    replica_set.members[0]
        .client()
        .database(&stream.name)
        .collection("items")
        .insert_one(doc! { "_id": 1 })
        .wait()?;

    assert_eq!(ids(&run.exits_with(3)?.events()?), [0]);
    Ok(())
}
