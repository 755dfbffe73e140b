//! `--transactions`.

use xtask::oracle::ensure_whole_transactions;

use std::collections::BTreeSet;

use super::*;
use crate::rows::avro_values;

/// A write of its own, and then a transaction with two events in `items` and one in `other`.
fn write(stream: &Stream) -> Result<()> {
    let other = stream.items.client().database(&stream.name).collection("other");
    insert(stream, [doc! { "_id": 0 }])?;
    let mut transaction = Transaction::start(stream.items.client())?;
    transaction.insert(&stream.items, [doc! { "_id": 1 }])?;
    transaction.insert(&other, [doc! { "_id": 2 }, doc! { "_id": 3, "tenant": "b" }])?;
    stream.items.delete_one(doc! { "_id": 0 }).session(&mut transaction.session).wait()?;
    transaction.commit()
}

fn of_two_collections() -> Result<Stream> {
    let settings = "[[rule]]\ncollection = 'DB.other'\nwhere = { tenant = { '$ne' = 'b' } }";
    Stream::new()?.with(&["--transactions"]).with_settings(settings)
}

fn counts(stream: &Stream) -> Value {
    let count =
        |name, count| json!({ "data_collection": format!("{}.{name}", stream.name), "event_count": count });
    json!([count("items", 2), count("other", 1)])
}

fn check_topics(stream: &Stream, must_be_atomic: bool) -> Result<usize> {
    let ends = read_binary_topic(&BROKER, &format!("{}.transaction", stream.name))?;
    ensure_whole_transactions(&read_binary_topic(&BROKER, &stream.topic())?, &ends, must_be_atomic)
}

fn insert_in_one_transaction(stream: &Stream, count: i32, bytes: usize) -> Result<()> {
    let mut transaction = Transaction::start(&REPLICA_SET.client)?;
    (0..count).try_for_each(|id| {
        transaction.insert(&stream.items, [doc! { "_id": id, "pad": "x".repeat(bytes) }])
    })?;
    transaction.commit()
}

#[test]
fn the_ends_enclose_what_is_published_and_the_last_needs_no_later_write() -> Result<()> {
    let stream = of_two_collections()?;
    let mut run = stream.optail.start(&[])?;
    write(&stream)?;
    let events = run.wait_for_events(6)?;
    assert_eq!(
        operations(&events),
        ["insert", "transactionBegin", "insert", "insert", "delete", "transactionEnd"]
    );
    assert_eq!((&events[5]["event_count"], &events[5]["data_collections"]), (&json!(3), &counts(&stream)));
    let parsed: Vec<ChangeEvent> = serde_json::from_value(events.clone().into())?;
    let places = parsed.iter().filter_map(|it| it.change().transaction.as_ref());
    let orders = places.inspect(|it| assert!(events[1]["id"] == it.id && events[5]["id"] == it.id));
    assert_eq!(
        Vec::from_iter(orders.map(|it| (it.total_order, it.data_collection_order))),
        [(1, 1), (2, 1), (3, 2)]
    );
    // A consumer drops what is not higher than the last id.
    assert!(parsed.is_sorted_by(|one, next| one.change().id < next.change().id), "{events:?}");

    let through_change_stream =
        stream.optail.on_another_host()?.catch_up(&["--source", "change-stream"])?.events()?;
    let without_times = |events: &[Value]| {
        Vec::from_iter(
            events
                .iter()
                .map(|it| ["_id", "id", "transaction", "data_collections"].map(|name| it[name].clone())),
        )
    };
    assert_eq!(without_times(&through_change_stream), without_times(&events));
    run.stop().map(drop)
}

#[test]
fn rows_have_their_place_in_headers_and_avro_has_the_ends_too() -> Result<()> {
    for format in ["row", "debezium"] {
        let stream = of_two_collections()?.with(&["--format", format, "--partitions", "1"]).in_avro();
        write(&stream)?;
        stream.optail.catch_up(&[])?;
        let ends = avro_values(&format!("{}.transaction", stream.name))?;
        assert_eq!((&ends[0]["status"], &ends[1]["data_collections"]), (&json!("BEGIN"), &counts(&stream)));
        let delete = read_binary_topic(&BROKER, &stream.topic())?.remove(2);
        assert!(delete.headers.contains(&("optail.transaction.total_order".into(), Some("3".into()))));
        if format == "debezium" {
            let place = json!({ "id": ends[0]["id"], "total_order": 3, "data_collection_order": 2 });
            assert_eq!(avro_values(&stream.topic())?[2]["transaction"], place);
        }
    }
    Ok(())
}

#[test]
fn exactly_once_shows_nothing_of_a_transaction_that_cannot_be_finished() -> Result<()> {
    let stream = Stream::new()?.to(&BROKER).with(&["--transactions", "--delivery", "exactly-once"]);
    BROKER.create_topic(&stream.topic(), 2)?;
    stream.insert(-1..0)?;
    let mut transaction = Transaction::start(&REPLICA_SET.client)?;
    transaction.insert(&stream.items, (0..100).map(|id| doc! { "_id": id, "pad": "x".repeat(20_000) }))?;
    transaction
        .insert(&stream.items, [doc! { "_id": 100, "pad": "x".repeat(2_000_000) }, doc! { "_id": 101 }])?;
    transaction.commit()?;
    stream.optail.spawn(&[])?.fails_with(1, "record-too-large", &[])?;
    assert!(ids(&topic_events(&stream.topic())?).iter().all(|&id| id < 0));

    BROKER.set_topic_option(&stream.topic(), "max.message.bytes", "3000000")?;
    stream.optail.catch_up(&[])?;
    assert_eq!((check_topics(&stream, true)?, topic_events(&stream.topic())?.len()), (1, 103));
    Ok(())
}

#[test]
fn one_of_many_oplog_entries_is_atomic_and_one_past_the_limit_says_that_it_is_not() -> Result<()> {
    for (megabytes, is_atomic) in [(40, true), (75, false)] {
        let stream = Stream::new()?.to(&BROKER).with(&["--transactions", "--delivery", "exactly-once"]);
        insert_in_one_transaction(&stream, megabytes, 1 << 20)?;
        let run = stream.optail.catch_up(&[])?;
        // If a session ends before the first commit, the next one sends the transaction again, and warns again.
        let (mut in_session, mut most) = (0, 0);
        for message in run.messages()?.iter() {
            in_session = if message.is("stream-started")? { 0 } else { in_session };
            in_session += usize::from(message.is("transaction-split")?);
            most = most.max(in_session);
        }
        assert_eq!(most, usize::from(!is_atomic), "{}", run.log()?);
        assert_eq!(run.count("transaction-split", &["64 MiB"])? == 0, is_atomic);
        assert_eq!(check_topics(&stream, false)?, 1);
        assert_eq!(check_topics(&stream, true).is_ok(), is_atomic);
        stream.items.drop().wait()?;
    }
    Ok(())
}

#[test]
fn a_stream_that_resumes_within_a_transaction_goes_on_counting() -> Result<()> {
    let stream = Stream::new()?.with(&["--transactions"]);
    insert_in_one_transaction(&stream, 300, 300_000)?;
    let (mut run, mut output) = spawn_blocked(&stream.optail, &[])?;
    let mut events = read_events(&mut output, 5)?;
    run.process.signal(Signal::SIGTERM)?;
    run.wait_for("stopping", &[])?;
    events.extend(read_events(&mut output, usize::MAX)?);
    run.exits_with(0)?;
    assert!(events.len() < 300, "it must stop within the transaction");

    events.extend(stream.optail.catch_up(&[])?.events()?);
    let orders = events.iter().filter_map(|it| it["transaction"]["total_order"].as_i64());
    assert_eq!(
        (Vec::from_iter(orders), events.len(), &events[301]["event_count"]),
        (numbers(1..301), 302, &json!(300))
    );
    Ok(())
}

#[test]
fn on_a_cluster_each_commit_has_ends_and_an_id_of_its_own() -> Result<()> {
    for source in ["oplog", "change-stream"] {
        let stream = Stream::through(&CLUSTER, &CLUSTER.uri())?.to(&BROKER).with(&[
            "--transactions",
            "--source",
            source,
        ]);
        CLUSTER.shard_by_ranges(&stream.namespace(), doc! { "_id": 1 }, &[doc! { "_id": 0 }])?;
        for id in 1..=10 {
            let mut transaction = Transaction::start(&CLUSTER.client)?;
            transaction.insert(&stream.items, [id, -id, id + 100].map(|id| doc! { "_id": id }))?;
            transaction.commit()?;
        }
        if CLUSTER.series()? >= (6, 0) || source != "oplog" {
            stream.optail.catch_up(&["--delivery", "exactly-once"])?;
            let (parts, events) = (check_topics(&stream, true)?, topic_events(&stream.topic())?);
            let ids = BTreeSet::from_iter(events.iter().map(|it| it["transaction"]["id"].to_string()));
            assert!((10..=20).contains(&parts), "{parts}");
            assert_eq!((events.len(), ids.len()), (30, parts));
        }
    }
    Ok(())
}
