//! A rule's `outbox`. Its records are compared with Debezium's in `debezium.rs`.

use super::*;

/// Its topics begin with the stream's name and `-out.`.
fn outbox(options: &str) -> Result<Stream> {
    let keys = format!("[rule.outbox]\nroute.topic.replacement = 'DB-out.${{routedByValue}}'\n{options}");
    Ok(with_rule(Stream::new()?, &keys)?.to(&BROKER))
}

fn message(id: i32, kind: &str) -> Document {
    doc! { "_id": id, "aggregatetype": kind, "aggregateid": "k", "payload": format!("p{id}") }
}

fn values(topic: &str) -> Result<Vec<String>> {
    Ok(read_topic(&BROKER, topic)?.into_iter().map(|it| it.value).collect())
}

fn topics_with(text: &str) -> Result<Vec<String>> {
    let mut topics =
        Vec::from_iter(BROKER.topics()?.into_iter().map(|(name, _)| name).filter(|it| it.contains(text)));
    topics.sort();
    Ok(topics)
}

#[test]
fn only_inserts_are_published_and_nothing_is_ever_swept_or_sent_again() -> Result<()> {
    for source in ["oplog", "change-stream"] {
        let stream = with_rule(Stream::new()?, "outbox = true\ndrop = ['payload.card']")?
            .to(&BROKER)
            .with(&["--source", source]);
        let topic = format!("outbox.event.{}", stream.name);
        let mut transaction = Transaction::start(&REPLICA_SET.client)?;
        let first = doc! { "_id": 1, "aggregatetype": &stream.name, "aggregateid": 7, "payload": { "n": "x", "card": 1 } };
        transaction.insert(&stream.items, [first, message(2, &stream.name)])?;
        stream.items.delete_one(doc! { "_id": 1 }).session(&mut transaction.session).wait()?;
        transaction.commit()?;
        update(&stream, 2, doc! { "$set": { "payload": "changed" } })?;
        stream.optail.catch_up(&["--partitions", "1"])?.reports("outbox-document-changed", &["WARN"])?;
        let records = read_topic(&BROKER, &topic)?;
        let shown = Vec::from_iter(records.iter().map(|it| (&*it.key, &*it.value, &*it.headers["id"])));
        assert_eq!(shown, [("7", "{\n  \"n\": \"x\"\n}", "1"), ("k", "p2", "2")]);

        BROKER.grow_topic(&topic, 3)?;
        rewrite(&stream, &rule("outbox = true\nwhere = { aggregateid = 'k' }"))?;
        stream.optail.catch_up(&[])?;
        stream.items.drop().wait()?;
        stream.optail.catch_up(&[])?;
        assert_eq!((values(&topic)?.len(), topics_with(&stream.topic())?), (2, vec![]));
    }
    Ok(())
}

#[test]
fn a_snapshot_publishes_what_waits_and_other_collections_keep_their_format() -> Result<()> {
    let stream = outbox("")?.with_snapshot().with(&["--format", "row"]);
    insert(&stream, [message(1, "a")])?;
    REPLICA_SET.collection(&stream.name, "orders").insert_one(doc! { "_id": 1, "n": 2 }).wait()?;
    let mut run = stream.optail.start(&[])?;
    run.wait_for("snapshot-complete", &[])?;
    stream.optail.verify(&[])?.exits_with(0)?.reports("verify-unsupported", &["outbox"])?;
    assert_eq!(values(&format!("{}-out.a", stream.name))?, ["p1"]);
    assert_eq!(topic_events(&format!("{0}.{0}.orders", stream.name))?[0]["n"], 2.0);
    run.stop().map(drop)
}

#[test]
fn a_value_stays_text_and_reaches_no_reserved_topic() -> Result<()> {
    let stream = with_rule(Stream::new()?, "outbox = { route.topic.replacement = '$1' }")?.to(&BROKER);
    let (name, dead_letters) = (&stream.name, format!("{}-dead", stream.name));
    let aims = [
        stream.checkpoint_topic(),
        format!("{name}-pool"),
        format!("other-{name}-checkpoints"),
        dead_letters.clone(),
        format!("{name}.transaction"),
        format!("{name}.{name}.orders"),
        format!("__{name}"),
        format!("../{name} ${{routedByValue}}\n"),
        format!("{name}{}", "x".repeat(300)),
    ];
    insert(&stream, aims.iter().zip(0..).map(|(aim, id)| message(id, aim)))?;
    stream.optail.catch_up(&["--dead-letter-topic", &dead_letters])?;
    let mut topics = topics_with(name)?;
    topics.retain(|topic| *topic != stream.checkpoint_topic());
    assert!(topics.len() == aims.len() && topics.iter().all(|it| !aims.contains(it)), "{topics:?}");
    topics.iter().try_for_each(|topic| values(topic).map(|values| assert_eq!(values.len(), 1)))
}

#[test]
fn nor_the_topic_of_a_collection_while_an_ordinary_name_is_left_alone() -> Result<()> {
    let stream = with_rule(Stream::new()?, "outbox = { route.topic.replacement = '$1' }")?.to(&BROKER);
    let (mirror, ordinary) = (format!("{}x-orders", stream.name), format!("{}x.car-pool", stream.name));
    insert(&stream, [message(1, &mirror), message(2, &ordinary)])?;
    stream.optail.catch_up(&["--topic", "{db}x-{coll}"])?.reports("outbox-topic-changed", &[&mirror])?;
    assert!(!topics_with(&stream.name)?.contains(&mirror) && values(&ordinary)? == ["p2"]);
    Ok(())
}

#[test]
fn the_limit_on_new_topics_holds_across_restarts_and_loses_nothing() -> Result<()> {
    let stream = outbox("route.topic.limit = 2")?;
    let topic = |kind: &str| format!("{}-out.{kind}", stream.name);
    insert(&stream, [message(1, "a"), message(2, "b")])?;
    stream.optail.catch_up(&[])?;
    insert(&stream, [message(3, "a"), message(4, "c"), message(5, "a")])?;
    for _ in 0..2 {
        stream.optail.on_another_host()?.spawn(&[])?.fails_with(1, "outbox-topic-limit", &[&topic("c")])?;
    }
    assert_eq!(topics_with(&topic(""))?, [topic("a"), topic("b")]);
    BROKER.create_topic(&topic("c"), 1)?;
    stream.optail.catch_up(&[])?;
    assert_eq!([values(&topic("a"))?, values(&topic("c"))?], [vec!["p1", "p3", "p5"], vec!["p4"]]);
    Ok(())
}

#[test]
fn a_document_that_cannot_be_routed_stops_the_stream_or_is_kept_whole() -> Result<()> {
    let stream = outbox("collection.op.invalid.behavior = 'fatal'")?;
    let (topic, dead_letters) = (format!("{}-out.a", stream.name), format!("{}-dead", stream.name));
    insert(
        &stream,
        [message(1, "a"), doc! { "_id": 2, "aggregateid": 1, "payload": "precious" }, message(3, "a")],
    )?;
    let run = stream.optail.spawn(&[])?.fails_with(1, "outbox-document-invalid", &["aggregatetype"])?;
    assert!(values(&topic)? == ["p1"] && !run.log()?.contains("precious"));
    stream.optail.catch_up(&["--dead-letter-topic", &dead_letters])?.reports("record-dead-lettered", &[])?;
    assert!(topic_events(&dead_letters)?[0]["document"].as_str().is_some_and(|it| it.contains("precious")));

    insert(&stream, [message(4, "a")])?;
    update(&stream, 1, doc! { "$set": { "sent": true } })?;
    stream.optail.spawn(&[])?.fails_with(1, "outbox-document-changed", &[])?;
    assert_eq!(values(&topic)?, ["p1", "p3", "p4"]);
    Ok(())
}

#[test]
fn a_document_may_choose_its_partition_and_one_that_is_missing_is_named() -> Result<()> {
    let stream =
        outbox("collection.fields.additional.placement = ['p:partition']")?.with(&["--partitions", "3"]);
    let topic = format!("{}-out.a", stream.name);
    insert(
        &stream,
        [2, 4].map(|partition| {
            Document::from_iter(message(partition, "a").into_iter().chain(doc! { "p": partition }))
        }),
    )?;
    stream.optail.spawn(&[])?.fails_with(1, "record-rejected", &["no partition 4"])?;
    BROKER.grow_topic(&topic, 5)?;
    stream.optail.catch_up(&[])?;
    assert_eq!(distinct(read_topic(&BROKER, &topic)?.iter().map(|it| it.partition.into()).collect()), [2, 4]);
    Ok(())
}

#[test]
fn a_message_that_kafka_rejects_stops_the_stream_or_is_kept_whole() -> Result<()> {
    let stream = outbox("collection.field.event.timestamp = 'at'")?.with(&["--transactions"]);
    let (topic, dead_letters) = (format!("{}-out.a", stream.name), format!("{}-dead", stream.name));
    let at = |id, hours: i64| {
        let time = bson::DateTime::now().timestamp_millis() + hours * 3_600_000;
        Document::from_iter(message(id, "a").into_iter().chain(doc! { "at": time }))
    };
    insert(&stream, [at(1, 0)])?;
    let mut transaction = Transaction::start(&REPLICA_SET.client)?;
    transaction.insert(&stream.items, [at(2, 2), at(3, -2)])?;
    transaction.commit()?;
    stream.optail.spawn(&[])?.fails_with(
        1,
        "record-timestamp-rejected",
        &["message.timestamp.after.max.ms"],
    )?;
    stream.optail.catch_up(&["--dead-letter-topic", &dead_letters])?;
    assert_eq!(values(&topic)?.last().context("it is empty")?, "p3");

    let letter = read_binary_topic(&BROKER, &dead_letters)?.remove(0);
    assert_eq!(letter.json()?["message"], json!({ "key": "aw==", "value": "cDI=" }));
    for (name, value) in [("id", b"2"), ("optail.transaction.total_order", b"1")] {
        assert!(letter.headers.contains(&(name.to_owned(), Some(value.to_vec()))), "{name}");
    }
    Ok(())
}

#[test]
fn a_dead_letter_that_does_not_fit_stops_the_stream() -> Result<()> {
    for kind in [bson::bson!("a"), Bson::Null] {
        let stream = outbox("")?;
        let dead_letters = format!("{}-dead", stream.name);
        let flags = ["--dead-letter-topic", &dead_letters];
        [&dead_letters, &format!("{}-out.a", stream.name)]
            .iter()
            .try_for_each(|it| BROKER.create_topic(it, 1))?;
        insert(
            &stream,
            [doc! { "aggregatetype": kind, "aggregateid": 1, "payload": "x".repeat(1_200_000) }],
        )?;
        stream.optail.spawn(&flags)?.fails_with(1, "record-too-large", &["does not fit", &dead_letters])?;
        BROKER.set_topic_option(&dead_letters, "max.message.bytes", "2000000")?;
        stream.optail.catch_up(&flags)?;
        assert!(read_topic(&BROKER, &dead_letters)?[0].value.len() > 1_200_000);
    }
    Ok(())
}

#[test]
fn messages_and_the_ends_of_transactions_are_not_compacted_with_the_other_topics() -> Result<()> {
    let (stream, compact) = (outbox("")?, ["--topic-option", "cleanup.policy=compact"]);
    let mut transaction = Transaction::start(&REPLICA_SET.client)?;
    transaction.insert(&stream.items, [message(1, "a")])?;
    transaction.insert(&REPLICA_SET.collection(&stream.name, "orders"), [doc! {}])?;
    transaction.commit()?;
    stream.optail.catch_up(&[&compact[..], &["--transactions", "--full-document", "lookup"]].concat())?;
    for (topic, policy) in [("N-out.a", "delete"), ("N.transaction", "delete"), ("N.N.orders", "compact")] {
        let found = BROKER.topic_option(&topic.replace('N', &stream.name), "cleanup.policy")?;
        assert_eq!(found.as_deref(), Some(policy), "{topic}");
    }
    Ok(())
}

#[test]
fn a_misspelt_outbox_is_not_published_as_a_collection() -> Result<()> {
    let stream = Stream::new()?.with_settings(&rule("outbox = true").replace("items", "itmes"))?.to(&BROKER);
    insert(&stream, [message(1, "a")])?;
    stream.optail.spawn(&[])?.fails_with(2, "pattern-misspelt", &["itmes"]).map(drop)
}
