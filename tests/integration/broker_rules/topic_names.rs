//! Two collections share a topic only if the settings ask for it.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use bson::doc;
use xtask::Wait;
use xtask::records::read_topic;

use crate::fixtures::*;

fn insert_into(stream: &Stream, collections: &[&str]) -> Result<()> {
    collections.iter().try_for_each(|name| {
        Ok(REPLICA_SET.collection(&stream.name, name).insert_one(doc! {}).wait().map(drop)?)
    })
}

/// By namespace. Fails if a topic holds several namespaces, or a namespace has several topics.
fn topics_of(stream: &Stream) -> Result<BTreeMap<String, String>> {
    let mut topics = BTreeMap::new();
    for (topic, _) in
        BROKER.topics()?.into_iter().filter(|(it, _)| it.starts_with(&format!("{}.", stream.name)))
    {
        let namespaces = BTreeSet::from_iter(
            read_topic(&BROKER, &topic)?.iter().map(|it| it.headers["optail.ns"].clone()),
        );
        assert!(namespaces.len() <= 1, "{topic} holds {namespaces:?}");
        for namespace in namespaces {
            assert_eq!(topics.insert(namespace, topic.clone()), None, "beside {topic}");
        }
    }
    Ok(topics)
}

#[test]
fn in_debeziums_format_each_collection_keeps_a_topic_of_its_own_across_restarts() -> Result<()> {
    let stream = Stream::new()?.to(&BROKER).with(&["--format", "debezium"]);
    let long = ["1", "2"].map(|end| "long".repeat(58) + end);
    let mut names = ["что", "где", "a.b", "a_b", "a b", &long[0], &long[1]];
    insert_into(&stream, &names)?;
    stream.optail.catch_up(&[])?;
    let topics = topics_of(&stream)?;
    let first = &topics[&format!("{}.что", stream.name)];
    assert_eq!((topics.len(), first), (names.len(), &format!("{0}.{0}.___", stream.name)));
    let run = stream.optail.start(&[])?;
    stream.optail.verify(&[])?.exits_with(0)?;
    run.stop()?;

    // Not even a topic that has lost its records goes to another collection.
    BROKER.delete_topic(first)?;
    names.reverse();
    insert_into(&stream, &names)?;
    stream.optail.on_another_host()?.catch_up(&[])?;
    assert_eq!(topics_of(&stream)?, topics);
    Ok(())
}

#[test]
fn a_topic_with_no_owner_on_record_stays_with_the_collection_whose_events_it_holds() -> Result<()> {
    let stream = Stream::new()?.to(&BROKER).with(&["--format", "debezium"]);
    insert_into(&stream, &["что"])?;
    stream.optail.catch_up(&["--partitions", "3"])?;
    BROKER.delete_topic(&stream.checkpoint_topic())?;
    insert_into(&stream, &["где", "что"])?;
    stream.optail.catch_up(&[])?;
    let topics = topics_of(&stream)?;
    assert_eq!(
        (topics.len(), &topics[&format!("{}.что", stream.name)]),
        (2, &format!("{0}.{0}.___", stream.name))
    );
    Ok(())
}

#[test]
fn a_template_that_joins_database_and_collection_keeps_them_apart() -> Result<()> {
    let stream = Stream::new()?.to(&BROKER);
    let other_database = format!("{}-a", stream.name);
    insert_into(&stream, &["a-b"])?;
    REPLICA_SET.collection(&other_database, "b").insert_one(doc! {}).wait()?;
    stream.optail.catch_up(&[
        "--topic",
        "{name}.{db}-{coll}",
        "--include",
        &stream.name,
        "--include",
        &other_database,
    ])?;
    assert_eq!(topics_of(&stream)?.len(), 2);
    Ok(())
}
