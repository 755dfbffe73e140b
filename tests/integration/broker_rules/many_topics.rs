//! Many topics that are new at once.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;
use bson::doc;
use xtask::Wait;
use xtask::records::read_topic;
use xtask::servers::proxy::Action;

use super::managed::MANAGED;
use crate::fixtures::*;

const CREATE_TOPICS: Option<i16> = Some(19);

#[test]
fn they_are_created_together_with_their_settings_and_similar_names_stay_apart() -> Result<()> {
    let stream = MANAGED.stream()?;
    let names = (0..30).map(|number| format!("items{number}")).chain(["a.b".to_owned(), "a_b".to_owned()]);
    for name in names.clone() {
        REPLICA_SET.command(&stream.name, doc! { "create": name })?;
    }
    // Topics are created for each batch of events. A transaction keeps other tests' writes from splitting the batch.
    let mut session = stream.items.client().start_session().wait()?;
    session.start_transaction().wait()?;
    for (id, name) in (0..).zip(names) {
        REPLICA_SET
            .collection(&stream.name, &name)
            .insert_one(doc! { "_id": id })
            .session(&mut session)
            .wait()?;
    }
    session.commit_transaction().wait()?;
    let requests = Arc::new(AtomicUsize::new(0));
    let counted = Arc::clone(&requests);
    MANAGED.set_rule(&stream, move |message| {
        counted.fetch_add((message.kafka_api_key() == CREATE_TOPICS).into(), Ordering::Relaxed);
        Action::Pass
    });
    let run = stream.optail.catch_up(&["--partitions", "2", "--topic-option", "retention.ms=7200000"])?;
    assert_eq!(run.count("topic-created", &[&format!("{}.", stream.name)])?, 32);
    // One is for the checkpoint topic, one for the first topic, two for the similar name, and one for all the others.
    assert_eq!(requests.load(Ordering::Relaxed), 5);

    let mut found = Vec::new();
    for (topic, partitions) in MANAGED.broker.topics()? {
        if topic.starts_with(&format!("{}.", stream.name)) {
            let retention = MANAGED.broker.topic_option(&topic, "retention.ms")?;
            let records = read_topic(&MANAGED.broker, &topic)?;
            assert_eq!((partitions, retention.as_deref(), records.len()), (2, Some("7200000"), 1), "{topic}");
            found.extend(record_ids(&records));
        }
    }
    assert_eq!(distinct(found), numbers(0..32));
    Ok(())
}
