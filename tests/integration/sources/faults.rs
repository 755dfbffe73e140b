//! The change stream goes on through what ends or breaks an application's own.

use anyhow::Result;
use bson::doc;
use xtask::servers::proxy::{Action, Protocol, Proxy};
use xtask::servers::{ClusterPlan, Port, ReplicaSetPlan};
use xtask::{Wait, wait_until};

use super::*;
use crate::short_oplog::{roll_over, short_oplog};
use crate::transient_faults::leave_only_the_last_member;

#[test]
fn drops_and_renames_do_not_end_it() -> Result<()> {
    let stream = Stream::new()?;
    let mut run = stream.optail.start(&CHANGE_STREAM)?;
    stream.insert(0..1)?;
    REPLICA_SET.command(&stream.name, doc! { "dropDatabase": 1 })?;
    stream.insert(1..2)?;
    REPLICA_SET
        .admin(doc! { "renameCollection": stream.namespace(), "to": format!("{}.old", stream.name) })?;
    stream.insert(2..3)?;
    run.wait_until("the last insert", |run| Ok(run.output()?.contains(r#""documentKey":{"_id":2}"#)))?;
    let mut events = run.events()?;
    events.retain(|event| event["snapshot"] != true);
    assert_eq!(operations(&events), ["insert", "drop", "dropDatabase", "insert", "rename", "insert"]);
    Ok(())
}

#[test]
fn an_event_over_16_megabytes_comes_whole() -> Result<()> {
    let stream = Stream::new()?.with(&["--before", "--full-document", "exact"]);
    keep_pre_images(&REPLICA_SET, &stream.name, "items")?;
    stream.insert_padded(0..1, 9 << 20)?;
    stream.items.update_one(doc! {}, doc! { "$set": { "padding": "y".repeat(9 << 20) } }).wait()?;
    stream.insert(1..2)?;
    let output = stream.optail.on_another_host()?.catch_up(&CHANGE_STREAM)?.output()?;
    assert_eq!(Vec::from_iter(output.lines().map(|line| line.len() >> 20)), [9, 27, 0]);
    assert!(output == stream.optail.catch_up(&OPLOG)?.output()?);
    Ok(())
}

#[test]
fn an_event_that_the_server_cannot_split_stops_it_for_the_oplog_to_pass() -> Result<()> {
    for megabytes in [3, 6] {
        // Any other test's change stream on the whole deployment would stop too.
        let replica_set = ReplicaSetPlan::of(1).start()?;
        let stream = Stream::on(&replica_set)?;
        stream.items.insert_one(doc! { "_id": "k".repeat(megabytes * 1_000_000) }).wait()?;
        let run = stream.optail.spawn(&CHANGE_STREAM)?.fails_with(
            1,
            "change-event-too-large",
            &["--source oplog"],
        )?;
        assert!(!run.log()?.contains("upgrade"));
        assert_eq!(stream.optail.catch_up(&OPLOG)?.events()?.len(), 1);
    }
    Ok(())
}

#[test]
fn a_failover_loses_and_repeats_nothing() -> Result<()> {
    let mut replica_set = ReplicaSetPlan::of(3).start()?;
    let stream = Stream::on(&replica_set)?.with(&["--follow", "primary"]);
    let mut run = stream.optail.start(&CHANGE_STREAM)?;
    let (written, ()) = under_writes(&stream, || {
        run.wait_for_events(20)?;
        replica_set.elect(1)?;
        run.wait_for_events(run.events()?.len() + 20)?;
        replica_set.members[1].kill();
        replica_set.elect_any()?;
        run.wait_for_events(run.events()?.len() + 20).map(drop)
    })?;
    let mut published = ids(&run.wait_for_events(written.try_into()?)?);
    published.sort_unstable();
    assert_eq!(published, numbers(0..written));
    Ok(())
}

#[test]
fn a_cursor_whose_connection_hangs_is_opened_again() -> Result<()> {
    let proxy = Proxy::start(Port::reserve()?, &REPLICA_SET.members[0].address(), Protocol::MongoDb)?;
    let stream =
        Stream::through(&REPLICA_SET, &format!("mongodb://{}/?directConnection=true", proxy.address()))?;
    let mut run = stream.optail.start(&CHANGE_STREAM)?;
    publishes_next(&stream, &mut run)?;
    let mut is_first = true;
    proxy.set_rule(move |message| match message.contains("getMore") && std::mem::take(&mut is_first) {
        true => Action::BlackHole,
        false => Action::Pass,
    });
    run.wait_for("mongodb-unreachable", &["opening the change stream again"])?;
    publishes_next(&stream, &mut run)
}

#[test]
fn published_changes_that_mongodb_has_lost_stop_it() -> Result<()> {
    let mut replica_set = ReplicaSetPlan::of(3).start()?;
    let stream = Stream::on(&replica_set)?.with(&CHANGE_STREAM);
    let mut run = stream.optail.start(&[])?;
    publishes_next(&stream, &mut run)?;
    replica_set.mark_on_all()?;
    replica_set.members[2].set_replicating(false)?;
    publishes_next(&stream, &mut run)?;
    leave_only_the_last_member(&mut replica_set)?;
    replica_set.mark()?;
    run.fails_with(3, "history-rolled-back", &[])?;
    let mended = stream.optail.catch_up(&["--on-history-lost", "snapshot"])?;
    assert_eq!(ids(&snapshot_events(&mended.events()?)), [0]);
    Ok(())
}

#[test]
fn an_idle_stream_keeps_ahead_of_the_oplog_and_a_stopped_one_reports_lost_history() -> Result<()> {
    let replica_set = short_oplog(1).start()?;
    let stream = Stream::on(&replica_set)?.with(&CHANGE_STREAM);
    stream.insert(0..1)?;
    let mut run = stream.optail.start(&[])?;
    run.wait_for_events(1)?;
    roll_over(&replica_set, &replica_set.members[0])?;
    let idle_until = replica_set.mark()?;
    wait_until("the checkpoint to pass the unwatched writes", || stream.optail.has_passed(idle_until))?;
    run.kill()?;
    stream.insert(1..2)?;
    assert_eq!(ids(&stream.optail.catch_up(&[])?.events()?), [1]);

    stream.insert(2..3)?;
    roll_over(&replica_set, &replica_set.members[0])?;
    let facts = ["oldest", "--on-history-lost skip", "checkpoint set"];
    assert!(stream.optail.spawn(&[])?.fails_with(3, "history-lost", &facts)?.events()?.is_empty());
    stream.optail.check(&[])?.exits_with(3)?;
    let mended = stream.optail.catch_up(&["--on-history-lost", "snapshot"])?.reports("gap-skipped", &[])?;
    assert_eq!(ids(&snapshot_events(&mended.events()?)), [0, 1, 2]);
    Ok(())
}

#[test]
fn shards_out_of_reach_decide_the_source_of_a_new_stream_and_are_an_outage_for_one_that_reads_them()
-> Result<()> {
    let cluster = ClusterPlan::of(1).start()?;
    let firewall = proxy_before_first_shard(&cluster)?;
    let reader = Stream::through(&cluster, &format!("mongodb://{}", cluster.router.address()))?;
    let mut run = reader.optail.start(&[])?;
    publishes_next(&reader, &mut run)?;
    run.stop()?;

    firewall
        .set_rule(|message| if message.is_of_client("optail") { Action::CutAfter(0) } else { Action::Pass });
    let mut run = reader.optail.spawn(&[])?;
    run.wait_for("mongodb-unreachable", &[])?;
    reader.insert(1..2)?;
    let newcomer = Stream { optail: reader.optail.on_another_host()?, ..reader };
    let mut newcomers_run = newcomer.optail.start(&[])?;
    assert_eq!(ids(&newcomers_run.wait_for_events(2)?), [0, 1]);
    assert_eq!(source_in_status(&newcomer)?, ("change-stream".into(), "unreachable".into()));

    assert_eq!(run.output()?, "");
    firewall.pass_all();
    assert_eq!(ids(&run.wait_for_events(1)?), [1]);
    run.reports("source-chosen", &["is the oplog"])?.never_reported("source-changed").map(drop)
}

#[test]
#[ignore = "full tier: a member is not taken to be stalled for 25 s"]
fn a_stalled_secondary_does_not_pass_for_an_idle_one() -> Result<()> {
    let replica_set = ReplicaSetPlan::of(3).start()?;
    replica_set.elect(0)?;
    let secondary = &replica_set.members[2];
    let stream =
        Stream::through(&replica_set, &format!("mongodb://{}", secondary.address()))?.with(&CHANGE_STREAM);
    let mut run = stream.optail.start(&[])?;
    publishes_next(&stream, &mut run)?;
    secondary.set_replicating(false)?;
    stream.insert(1..3)?;
    wait_until("the lag to show", || Ok(status(&stream.optail)?["lagSeconds"].as_u64() >= Some(25)))?;
    secondary.set_replicating(true)?;
    assert_eq!(ids(&run.wait_for_events(3)?), [0, 1, 2]);
    wait_until("the lag to end", || Ok(status(&stream.optail)?["lagSeconds"] == 0))
}

#[test]
fn a_mistyped_event_id_is_refused() -> Result<()> {
    for stream in [Stream::new()?, Stream::through(&CLUSTER, &CLUSTER.uri())?] {
        let stream = stream.with(&CHANGE_STREAM);
        stream.insert(0..1)?;
        stream.insert(1..2)?;
        let events = stream.optail.on_another_host()?.catch_up(&[])?.events()?;
        let id = events[0]["_id"].as_str().unwrap_or_default();
        let second = u32::from_str_radix(&id[..8], 16)?;
        for second in [second - 1, second + 3600] {
            let mistyped = format!("{second:08x}7fffffff{}", &id[16..]);
            stream.optail.spawn(&["--from", &mistyped])?.fails_with(2, "start-not-found", &["--from"])?;
            let checked = stream.optail.check(&["--from", &mistyped])?.exits_with(2)?.output()?;
            assert!(checked.contains("there is none at that time"), "{checked}");
        }
        assert_eq!(stream.optail.catch_up(&["--from", id])?.events()?, events[1..]);
    }
    Ok(())
}
