//! A filter that changes between two runs, and `optail snapshot --where`.

use xtask::servers::ReplicaSetPlan;

use super::*;

#[test]
fn a_new_filter_brings_the_topic_into_line_once() -> Result<()> {
    let stream = with_rule(Stream::new()?, "")?.to(&BROKER).with(&["--partitions", "3"]);
    insert_for_two_tenants(&stream, 0..40)?;
    for (keys, filter) in [
        ("", doc! {}),
        (TENANT_A, doc! { "tenant": "a" }),
        ("where = { _id = { '$gte' = 25 } }", doc! { "_id": { "$gte": 25 } }),
        ("", doc! {}),
    ] {
        rewrite(&stream, &rule(keys))?;
        stream.optail.catch_up(&[])?;
        assert_eq!(held_in_topic(&stream)?, found(&stream.items, filter)?, "{keys}");
        let records = read_topic(&BROKER, &stream.topic())?.len();
        stream.optail.on_another_host()?.with(&["--state-dir", "other"]).catch_up(&[])?;
        assert_eq!(read_topic(&BROKER, &stream.topic())?.len(), records, "{keys}");
    }
    Ok(())
}

#[test]
fn what_a_crashed_run_has_published_beyond_its_checkpoint_is_swept_too() -> Result<()> {
    let stream = with_rule(Stream::new()?, "")?.to(&BROKER);
    insert_for_two_tenants(&stream, 0..2)?;
    stream.optail.catch_up(&[])?;
    let position = stream.optail.position()?;
    insert_for_two_tenants(&stream, 2..10)?;
    stream.optail.catch_up(&[])?;
    stream.optail.checkpoint(&["set", &position])?.exits_with(0)?;
    rewrite(&stream, &rule(TENANT_A))?;
    stream.optail.catch_up(&[])?;
    assert_eq!(held_in_topic(&stream)?, found(&stream.items, doc! { "tenant": "a" })?);
    Ok(())
}

#[test]
fn so_is_a_snapshot_that_nothing_was_written_after() -> Result<()> {
    let deployment = ReplicaSetPlan::of(1).start()?;
    let stream = with_rule(Stream::on(&deployment)?, TENANT_A)?.to(&BROKER).with_snapshot();
    insert_for_two_tenants(&stream, 0..10)?;
    for tenant in ["a", "b", "a"] {
        rewrite(&stream, &rule(&format!("where = {{ tenant = '{tenant}' }}")))?;
        stream.optail.catch_up(&[])?;
        assert_eq!(held_in_topic(&stream)?, found(&stream.items, doc! { "tenant": tenant })?);
    }
    Ok(())
}

#[test]
fn and_what_is_published_while_a_reload_stops_the_stream() -> Result<()> {
    let stream = with_rule(Stream::new()?, "where = { tenant = { '$ne' = 'a' } }")?.to(&BROKER);
    let mut run = stream.optail.start(&[])?;
    under_writes(&stream, || {
        wait_for_records(&BROKER, &stream.topic(), 20)?;
        rewrite(&stream, &rule(TENANT_A))?;
        reload(&mut run, "settings-reloaded", &[])?;
        run.wait_for("sweep-complete", &[])
    })?;
    run.stop()?;
    stream.optail.catch_up(&[])?;
    assert_eq!(held_in_topic(&stream)?, BTreeMap::new());
    Ok(())
}

#[test]
fn on_stdout_markers_enclose_the_snapshot() -> Result<()> {
    let stream = with_rule(Stream::new()?, TENANT_A)?;
    insert_for_two_tenants(&stream, 0..4)?;
    assert_eq!(ids(&stream.optail.catch_up(&[])?.events()?), [0, 2]);
    rewrite(&stream, &rule("where = { tenant = 'b' }"))?;
    let events = stream.optail.catch_up(&[])?.reports("snapshot-scheduled", &["where"])?.events()?;
    assert_eq!(operations(&events), ["snapshotBegin", "insert", "insert", "snapshotEnd"]);
    assert_eq!(distinct(ids(&events[1..3])), [1, 3]);
    Ok(())
}

#[test]
fn a_snapshot_of_one_tenant_sends_only_that_and_sweeps_nothing() -> Result<()> {
    let stream = Stream::new()?.to(&BROKER).with(&["--partitions", "1", "--snapshot-markers"]);
    insert_for_two_tenants(&stream, 0..20)?;
    // The stream begins after those, and then misses the delete of a document that it has published.
    stream.optail.checkpoint(&["set", "now"])?.exits_with(0)?;
    insert_for_two_tenants(&stream, 21..22)?;
    stream.optail.catch_up(&[])?;
    stream.items.delete_one(doc! { "_id": 21 }).wait()?;
    stream.optail.checkpoint(&["set", "now"])?.exits_with(0)?;

    let mut run = stream.optail.start(&["--snapshot-rate", "5"])?;
    let ask = |filter| stream.optail.snapshot(&[&stream.namespace(), "--where", filter]);
    ask(r#"{"tenant": {"$regex": "a"}}"#)?.fails_with(2, "setting-invalid", &["$regex"])?;
    ask(r#"{"tenant": "a"}"#)?.exits_with(0)?;
    run.wait_for("snapshot-collection-started", &[])?;
    run.kill()?;
    stream.optail.catch_up(&[])?;
    let events = topic_events(&stream.topic())?;
    assert!(operations(&events).iter().all(|it| *it == "insert"), "{events:?}");
    assert_eq!(distinct(ids(&events[1..])), Vec::from_iter((0..20).step_by(2)));

    // The other tenant's documents are older than the stream, and so are not missing.
    let run = stream.optail.start(&[])?;
    let findings = stream.optail.verify(&[])?.exits_with(1)?.output()?;
    assert!(findings.contains(r#""extra""#) && !findings.contains(r#""missing""#), "{findings}");
    run.stop().map(drop)
}
