//! Debezium's format in Avro.

use xtask::connectors::{Connect, Jvm, Properties};
use xtask::records::read_topic;
use xtask::servers::ReplicaSetPlan;
use xtask::wait_until;
use xtask::workload::{Transaction, values};

use super::*;
use crate::replay;

/// Every kind of record, and ids of many types. Returns how many records that gives.
fn write(stream: &Stream, client: &mongodb::Client) -> Result<usize> {
    let (items, rng) =
        (&stream.items, &mut <rand::rngs::StdRng as rand::SeedableRng>::seed_from_u64(seed()?));
    insert(
        stream,
        (0..40).map(|serial| doc! { "_id": values::id(rng, serial), "text": "\"é\"\\\n🦀", "n": 1_i64 }),
    )?;
    insert(
        stream,
        [doc! { "_id": "updated", "list": Vec::from_iter(0..50), "gone": 1, "padding": "x".repeat(200) }],
    )?;
    let update =
        [doc! { "$set": { "list": { "$slice": ["$list", 40] }, "new": 1.5 } }, doc! { "$unset": "gone" }];
    items.update_one(doc! { "_id": "updated" }, update.to_vec()).wait()?;
    let mut transaction = Transaction::start(client)?;
    transaction.insert(items, [doc! { "_id": "brief" }])?;
    items.replace_one(doc! { "_id": "brief" }, doc! { "a": 1 }).session(&mut transaction.session).wait()?;
    items.delete_one(doc! { "_id": "brief" }).session(&mut transaction.session).wait()?;
    transaction.commit().map(|()| 46)
}

/// Without the connector's version and the processing time.
fn comparable(mut value: Value) -> Value {
    if !value.is_null() {
        (value["ts_ms"], value["source"]["version"]) = (Value::Null, Value::Null);
    }
    value
}

#[test]
fn avro_holds_what_json_does() -> Result<()> {
    let stream = Stream::new()?.with(&["--format", "debezium", "--partitions", "1"]).to(&BROKER);
    let count = write(&stream, &REPLICA_SET.client)?;
    let json_topic = format!("{}-json", stream.name);
    stream.optail.on_another_host()?.catch_up(&["--schemas", "none", "--topic", &json_topic])?;
    let flags = ["--encoding", "avro", "--schema-registry", &REGISTRY.url()];
    stream.optail.catch_up(&flags)?;

    let (mut decoder, in_json) = (Decoder::default(), read_topic(&BROKER, &json_topic)?);
    let in_avro = read_binary_topic(&BROKER, &stream.topic())?;
    assert_eq!((in_json.len(), in_avro.len()), (count, count));
    for (json, avro) in in_json.iter().zip(&in_avro) {
        assert_eq!(decoder.json(&avro.key)?.to_string(), json.key);
        let value = avro.value.as_ref().map_or(Ok(Value::Null), |value| decoder.json(value))?;
        assert_eq!(comparable(value), comparable(json.event().unwrap_or_default()));
    }
    Ok(())
}

#[test]
fn a_replay_writes_avro_but_no_rows() -> Result<()> {
    let (topic, dump) = (Stream::new()?.name, replay::as_bson(&[replay::insert(1)]));
    let (brokers, registry) = (BROKER.address(), REGISTRY.url());
    let flags = [
        "--kafka",
        &brokers,
        "--topic",
        &topic,
        "--encoding",
        "avro",
        "--schema-registry",
        &registry,
        "--format",
    ];
    replay::replay(&dump, &[&flags[..], &["debezium"]].concat())?.exits_with(0)?;
    assert_eq!(Vec::from_iter(avro_values(&topic)?.iter().map(|it| &it["after"])), [r#"{"_id": 1}"#]);
    replay::replay(&dump, &[&flags[..], &["row"]].concat())?
        .fails_with(2, "replay-unsupported", &["--format row"])
        .map(drop)
}

#[test]
#[ignore = "full tier: runs Debezium"]
fn keys_and_values_are_debeziums_and_a_cut_over_keeps_its_partitions_and_sweeps_its_keys() -> Result<()> {
    let replica_set = ReplicaSetPlan::of(1).start()?;
    let (stream, from) =
        (Stream::on(&replica_set)?.with(&["--format", "debezium"]).in_avro(), replica_set.mark()?);
    BROKER.create_topic(&stream.topic(), 5)?;
    let count = write(&stream, &replica_set.client)?;
    let connector = Properties::default()
        .with("connector.class", "io.debezium.connector.mongodb.MongoDbConnector")
        .with("mongodb.connection.string", replica_set.uri())
        .with("topic.prefix", &stream.name)
        .with("database.include.list", &stream.name)
        .with("snapshot.mode", "no_data")
        .with("capture.start.op.time", u64::from(from.time) << 32 | u64::from(from.increment))
        .with_avro(&REGISTRY);
    let worker = Connect::with_debezium(&BROKER, Jvm::QuickStart)?;
    worker.add(&stream.name, &connector)?;
    wait_until("Debezium's records", || {
        worker.check_running(&stream.name)?;
        Ok(read_binary_topic(&BROKER, &stream.topic())?.len() == count)
    })?;
    drop(worker);

    // What optail would register in an empty registry is what Debezium has registered.
    for line in stream.optail.schema(&[&stream.namespace(), "--avro"])?.exits_with(0)?.events()? {
        let registered = REGISTRY
            .get(&format!("subjects/{}/versions/latest", line["subject"].as_str().unwrap_or_default()))?;
        let [ours, theirs] =
            [&line, &registered].map(|it| serde_json::from_str::<Value>(it["schema"].as_str()?).ok());
        assert_eq!(ours.context("no schema")?, theirs.context("no schema")?);
    }

    // optail publishes the same writes to the same topic, so each partition must hold its records twice.
    stream.optail.catch_up(&[])?;
    let (mut decoder, all) = (Decoder::default(), read_binary_topic(&BROKER, &stream.topic())?);
    assert_eq!(all.len(), 2 * count);
    for partition in 0..5 {
        let records = Vec::from_iter(all.iter().filter(|it| it.partition == partition));
        let (theirs, ours) = records.split_at(records.len() / 2);
        assert_eq!(
            Vec::from_iter(ours.iter().map(|it| &it.key)),
            Vec::from_iter(theirs.iter().map(|it| &it.key))
        );
        for pair in ours.iter().zip(theirs).map(|(ours, theirs)| [&ours.value, &theirs.value]) {
            let [ours, theirs] = pair
                .map(|it| it.as_ref().map(|it| (it[..5].to_vec(), decoder.json(it).map(comparable).ok())));
            assert_eq!(ours, theirs);
            assert!(ours.is_none_or(|(_, decoded)| decoded.is_some()));
        }
    }

    // A record of Debezium's alone, which has none of optail's headers, is swept too.
    let mut orphan = all.into_iter().find(|it| it.value.is_some()).context("there is no record")?;
    orphan.key.splice(5.., *b"\x04-1");
    let (producer, topic): (rdkafka::producer::FutureProducer, _) =
        (BROKER.client_config().create()?, stream.topic());
    let record = rdkafka::producer::FutureRecord::to(&topic)
        .key(&orphan.key)
        .payload(orphan.value.as_deref().unwrap_or_default());
    producer.send(record, std::time::Duration::ZERO).wait().map_err(|(error, _)| error)?;
    stream.items.drop().wait()?;
    stream.optail.catch_up(&[])?;
    let last = read_binary_topic(&BROKER, &topic)?.into_iter().map(|it| ((it.partition, it.key), it.value));
    assert_eq!(HashMap::<_, _>::from_iter(last).values().flatten().count(), 0);
    Ok(())
}
