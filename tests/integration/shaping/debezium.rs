//! The outbox, transactions and heartbeats beside the real connector, on Kafka Connect and on the same writes.

use bson::oid::ObjectId;
use bson::spec::BinarySubtype;
use bson::{Binary, DateTime, Timestamp, bson};
use xtask::connectors::{Connect, Jvm, Properties};
use xtask::records::BinaryRecord;
use xtask::servers::{ReplicaSet, ReplicaSetPlan};
use xtask::wait_until;

use super::*;

const JSON_CONVERTER: &str = "org.apache.kafka.connect.json.JsonConverter";

/// `schemas` is `None` for the worker's string converter.
fn connector(
    replica_set: &ReplicaSet,
    stream: &Stream,
    prefix: &str,
    from: Timestamp,
    schemas: Option<bool>,
) -> Properties {
    let connector = Properties::default()
        .with("connector.class", "io.debezium.connector.mongodb.MongoDbConnector")
        .with("mongodb.connection.string", replica_set.uri())
        .with("topic.prefix", prefix)
        .with("database.include.list", &stream.name)
        .with("snapshot.mode", "no_data")
        .with("capture.start.op.time", u64::from(from.time) << 32 | u64::from(from.increment))
        .with("topic.creation.default.partitions", 3)
        .with("topic.creation.default.replication.factor", 1);
    let in_json = |all: Properties, (part, schemas)| {
        all.with(&format!("{part}.converter"), JSON_CONVERTER)
            .with(&format!("{part}.converter.schemas.enable"), schemas)
    };
    ["key", "value"].into_iter().filter_map(|part| Some((part, schemas?))).fold(connector, in_json)
}

/// By partition, once there are this many.
fn records_of(worker: &Connect, connector: &str, topic: &str, count: usize) -> Result<Vec<BinaryRecord>> {
    wait_until(&format!("{count} records in {topic}"), || {
        Ok(read_binary_topic(&BROKER, topic)?.len() >= count
            || worker.check_running(connector).map(|()| false)?)
    })?;
    in_partition_order(topic)
}

fn in_partition_order(topic: &str) -> Result<Vec<BinaryRecord>> {
    let mut records = read_binary_topic(&BROKER, topic)?;
    records.sort_by_key(|it| it.partition);
    Ok(records)
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

/// With `only_plain`, those whose keys and payloads the string converter can write.
fn messages(kind: &str, only_plain: bool) -> Vec<Document> {
    let (id, date) = (ObjectId::from_bytes([0xab; 12]), DateTime::from_millis(1_700_000_000_123));
    let (uuid, decimal) = (
        Binary { subtype: BinarySubtype::Uuid, bytes: vec![7; 16] },
        Bson::Decimal128("12.50".parse().unwrap()),
    );
    let rich = bson!({
        "int": 1, "long": 2_i64, "double": 1.5, "large": 1e10, "text": "x\"é🦀\n\u{1}{[,]}\\", "null": null, "bool": true,
        "id": id, "date": date, "binary": uuid.clone(), "decimal": decimal.clone(), "list": [1, 2], "lists": [[1], [2]],
        "documents": [{ "x": 1 }, { "x": 2, "y": "s" }], "empty": {}, "none": [], "nested": { "a": { "b": 1 } },
    });
    let plain = [
        (bson!(id), bson!("k é🦀\t\u{1f}\u{7f}/"), rich, bson!("Created")),
        (bson!(1), bson!(7), bson!(r#"{"a": 1}"#), bson!(5)),
        (bson!("s"), bson!(id), bson!("plain"), bson!(true)),
        (bson!(uuid.clone()), bson!(8_i64), bson!(" "), bson!(1.5)),
        (bson!(4_i64), bson!(1e10), Bson::Null, bson!(date)),
        (bson!(5), decimal.clone(), bson!({}), decimal),
        (bson!(6), bson!("k"), bson!(""), Bson::Null),
        (bson!(7), bson!("k"), bson!("p"), bson!({ "a": 1, "b": ["c"] })),
    ];
    let typed = [
        (bson!(8), bson!(uuid.clone()), bson!(uuid), bson!(id)),
        (bson!(9), bson!(date), bson!([1, 2]), bson!("t")),
        (bson!(10), bson!({ "a": 1, "b": "c" }), bson!(5), bson!("t")),
    ];
    let message = |(id, key, payload, extra)| {
        doc! {
            "_id": id, "aggregatetype": kind, "aggregateid": key, "payload": payload, "type": extra, "at": 1_700_000_000_000_i64, "v": 2,
        }
    };
    plain.into_iter().chain(typed.into_iter().filter(|_| !only_plain)).map(message).collect()
}

#[test]
#[ignore = "full tier: runs Debezium"]
fn outbox_records_are_debeziums_byte_for_byte() -> Result<()> {
    let (replica_set, worker) =
        (ReplicaSetPlan::of(1).start()?, Connect::with_debezium(&BROKER, Jvm::QuickStart)?);
    let headers = [
        ("collection.fields.additional.placement", "type:header:eventType,v:header"),
        ("collection.field.event.timestamp", "at"),
        ("route.tombstone.on.empty.payload", "true"),
    ];
    let envelope = [
        ("collection.fields.additional.placement", "v:envelope:version"),
        ("collection.expand.json.payload", "true"),
    ];
    let other_fields = [
        ("collection.field.event.id", "v"),
        ("collection.field.event.key", "aggregatetype"),
        ("collection.field.event.payload", "type"),
        ("route.topic.regex", "(?<routedByValue>Ord)er"),
    ];
    let cases: [(_, &[_]); 7] = [
        (Some(true), &[]),
        (Some(false), &[]),
        (None, &[]),
        (None, &headers),
        (Some(true), &[("collection.expand.json.payload", "true")]),
        (Some(false), &envelope),
        (Some(true), &other_fields),
    ];
    for (schemas, options) in cases {
        let (stream, from) = (Stream::on(&replica_set)?.to(&BROKER), replica_set.mark()?);
        let (name, messages) = (stream.name.clone(), messages("Order", schemas.is_none()));
        insert(&stream, messages.clone())?;
        update(&stream, 1, doc! { "$set": { "sent": true } })?;
        stream.items.delete_many(doc! {}).wait()?;

        let router = connector(&replica_set, &stream, &name, from, schemas)
            .with("transforms", "outbox")
            .with(
                "transforms.outbox.type",
                "io.debezium.connector.mongodb.transforms.outbox.MongoEventRouter",
            )
            .with("transforms.outbox.route.topic.replacement", format!("theirs.{name}.${{routedByValue}}"));
        worker.add(
            &name,
            &options
                .iter()
                .fold(router, |all, (key, value)| all.with(&format!("transforms.outbox.{key}"), value)),
        )?;
        let written = String::from_iter(options.iter().map(|(key, value)| format!("{key} = '{value}'\n")));
        let stream = with_rule(
            stream,
            &format!("[rule.outbox]\nroute.topic.replacement = 'ours.DB.${{routedByValue}}'\n{written}"),
        )?;
        let format: &[&str] = match schemas {
            Some(true) => &["--format", "debezium"],
            Some(false) => &["--format", "debezium", "--schemas", "none"],
            None => &[],
        };
        stream.optail.catch_up(&[format, &["--partitions", "3"]].concat())?;

        let kind = if options == other_fields { "Ord" } else { "Order" };
        let theirs = records_of(&worker, &name, &format!("theirs.{name}.{kind}"), messages.len())?;
        let shown = |record: &BinaryRecord| {
            let own = record
                .headers
                .iter()
                .filter(|(name, _)| !name.starts_with("__debezium") && !name.starts_with("optail."));
            let headers = Vec::from_iter(own.map(|(name, value)| (name, value.as_deref().map(text))));
            let time = record.timestamp.filter(|&it| it == 1_700_000_000_000);
            format!(
                "{:?}",
                (record.partition, text(&record.key), record.value.as_deref().map(text), headers, time)
            )
        };
        let ours = in_partition_order(&format!("ours.{name}.{kind}"))?;
        ours.iter()
            .zip(&theirs)
            .for_each(|(ours, theirs)| assert_eq!(shown(ours), shown(theirs), "with {options:?}"));
        assert_eq!(ours.len(), theirs.len());
        worker.remove(&name)?;
    }
    Ok(())
}

#[test]
#[ignore = "full tier: runs Debezium"]
fn the_records_of_transactions_are_debeziums_and_a_heartbeat_has_all_of_its_fields() -> Result<()> {
    let (replica_set, worker) =
        (ReplicaSetPlan::of(1).start()?, Connect::with_debezium(&BROKER, Jvm::QuickStart)?);
    let (stream, from) = (Stream::on(&replica_set)?.to(&BROKER), replica_set.mark()?);
    let (ours, theirs, other) =
        (&stream.name, &format!("theirs-{}", stream.name), replica_set.collection(&stream.name, "other"));
    for round in 0..5 {
        let mut transaction = Transaction::start(&replica_set.client)?;
        transaction.insert(&stream.items, (0..=round).map(|id| doc! { "_id": 10 * round + id }))?;
        transaction.insert(&other, [doc! {}])?;
        stream
            .items
            .update_one(doc! { "_id": 10 * round }, doc! { "$set": { "n": 1 } })
            .session(&mut transaction.session)
            .wait()?;
        stream.items.delete_one(doc! { "_id": 10 * round }).session(&mut transaction.session).wait()?;
        transaction.commit()?;
    }
    // Debezium ends a transaction only at the next write.
    stream.insert(100..101)?;
    let connector = connector(&replica_set, &stream, theirs, from, Some(true));
    worker.add(
        theirs,
        &connector.with("provide.transaction.metadata", true).with("heartbeat.interval.ms", 1000),
    )?;
    let run = stream.optail.start(&[
        "--format",
        "debezium",
        "--transactions",
        "--heartbeat",
        "1",
        "--partitions",
        "3",
    ])?;

    // Debezium gives an END the time of that next write, and lists its collections in no order.
    let comparable = |record: &BinaryRecord| {
        let mut value = record.json().unwrap_or_default();
        if value["payload"]["status"] == "END" {
            value["payload"]["ts_ms"].take();
            value["payload"]["data_collections"]
                .as_array_mut()
                .into_iter()
                .for_each(|it| it.sort_by_key(Value::to_string));
        }
        (record.partition, text(&record.key), value.to_string())
    };
    let [their_ends, our_ends] =
        [theirs, ours].map(|name| records_of(&worker, theirs, &format!("{name}.transaction"), 10));
    assert_eq!(
        Vec::from_iter(our_ends?.iter().map(comparable)),
        Vec::from_iter(their_ends?.iter().map(comparable))
    );
    for (collection, count) in [("items", 31), ("other", 5)] {
        let [theirs, ours] = [theirs, ours].map(|name| {
            let records = records_of(&worker, theirs, &format!("{name}.{ours}.{collection}"), count)?;
            let mut places = Vec::from_iter(records.iter().flat_map(BinaryRecord::json).map(|it| {
                format!(
                    "{} {} {}",
                    it["payload"]["op"], it["payload"]["transaction"], it["payload"]["source"]["ord"]
                )
            }));
            places.sort();
            anyhow::Ok(places)
        });
        assert_eq!(ours?, theirs?);
    }

    let [their_beat, our_beat] = [theirs, ours].map(|name| {
        anyhow::Ok(records_of(&worker, theirs, &format!("__debezium-heartbeat.{name}"), 1)?.remove(0))
    });
    let (their_beat, our_beat) = (their_beat?, our_beat?);
    assert_eq!((text(&our_beat.key), our_beat.partition), (text(&their_beat.key).replace(theirs, ours), 0));
    let mut schema = our_beat.json()?["schema"].take();
    schema["fields"].as_array_mut().into_iter().for_each(|fields| fields.truncate(1));
    assert_eq!(schema, their_beat.json()?["schema"]);
    run.stop().map(drop)
}
