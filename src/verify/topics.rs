//! Reads the subjects' topics, and files each record under its collection and key.

use std::collections::{BTreeMap, HashMap};

use serde::Deserialize;
use tracing::{info, warn};

use super::content::parse;
use super::history::Reset;
use super::spill::{Delivery, Entry, Spill};
use super::subject::{DOCUMENT_OPERATIONS, Subject};
use crate::code::Code;
use crate::consumer::Namespace;
use crate::event::{EventId, Timestamp};
use crate::failure::Result;
use crate::kafka::{Consumed, TopicReader};
use crate::route::Partitioning;
use crate::runtime::LogThrottle;
use crate::state::Checkpoint;

/// The subjects that share a topic, by name.
type Tenants<'a> = HashMap<Vec<u8>, &'a mut Subject>;

/// `checkpoint` is from before the first scan.
pub fn read(
    reader: &TopicReader,
    subjects: &mut [Subject],
    checkpoint: &Checkpoint,
    spill: &mut Spill,
) -> Result<()> {
    let mut topics = BTreeMap::<_, Tenants<'_>>::new();
    for subject in subjects {
        let tenants = topics.entry(reader.topic_of(&subject.route.destination)?).or_default();
        tenants.insert(subject.name.clone().into_bytes(), subject);
    }
    for (topic, mut tenants) in topics {
        let (mut count, mut throttle, mut latest) = (0_u64, LogThrottle::default(), HashMap::new());
        let extent = reader.read(&topic, |record| {
            if throttle.is_due() {
                info!(
                    code = %Code::VerifyProgress,
                    topic,
                    "reading topic {topic}, at its record {}",
                    count + 1
                );
            }
            count += 1;
            file(&record, latest.entry(record.partition).or_default(), &mut tenants, spill)
        })?;
        if extent.partitions == 0 {
            warn!(
                code = %Code::TopicMissing,
                topic,
                "there is no topic {topic}: nothing was published to it, it was deleted, or --topic differs"
            );
        }
        for subject in tenants.into_values() {
            subject.history.close(extent, checkpoint, &subject.name);
            // A document gets a new key, with no insert, when its shard key changes.
            subject.history.is_whole &= !subject.has_shard_key_in_key;
        }
    }
    Ok(())
}

/// `latest` is the latest time so far in the record's partition.
fn file(
    record: &Consumed<'_>,
    latest: &mut Timestamp,
    tenants: &mut Tenants<'_>,
    spill: &mut Spill,
) -> Result<()> {
    let (Some(id), Some(operation), Some(namespace)) = (record.id, record.operation, record.namespace) else {
        // Another producer wrote it. Consumers meet it all the same, after all that came before it.
        let id = EventId::of_snapshot(*latest, u32::MAX, record.offset.unsigned_abs().into());
        return tenants.values().try_for_each(|subject| deliver(record, id, subject, spill));
    };
    *latest = id.ts.max(*latest);
    if let Some(subject) = tenants.get_mut(namespace) {
        subject.history.note_event(id);
        if DOCUMENT_OPERATIONS.iter().any(|it| it.as_bytes() == operation) {
            deliver(record, id, subject, spill)?;
        } else if matches!(operation, b"drop" | b"rename") {
            subject.history.note_reset(id, Reset::Emptied);
        }
    }
    if operation == b"rename"
        && let Some(target) = target_of(record.value).and_then(|name| tenants.get_mut(name.as_bytes()))
    {
        target.history.note_event(id);
        target.history.note_reset(id, Reset::Replaced);
    }
    Ok(())
}

fn deliver(record: &Consumed<'_>, id: EventId, subject: &Subject, spill: &mut Spill) -> Result<()> {
    let delivery = Delivery {
        lane: if subject.route.plan.partitioning == Partitioning::Everywhere { record.partition } else { 0 },
        id,
        is_farewell: record.value.is_empty()
            && matches!(subject.route.plan.partitioning, Partitioning::ByField(_))
            && matches!(record.operation, Some(b"update" | b"replace")),
        partition: record.partition,
        offset: record.offset,
        value: record.value.to_vec(),
    };
    spill.add(subject.number, &subject.codec.bare_key(record.key), &Entry::Delivery(delivery))
}

fn target_of(rename: &[u8]) -> Option<String> {
    #[derive(Deserialize)]
    struct Rename {
        to: Namespace,
    }
    let Rename { to } = parse(rename)?;
    Some(format!("{}.{}", to.db, to.coll?))
}
