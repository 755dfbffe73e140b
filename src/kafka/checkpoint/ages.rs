//! Notes in the checkpoint topic of how old an event topic is; `sweep/topic_ages.rs` says what they are for.
//!
//! A note's key says everything, so the note of a new topic never overwrites that of a deleted one with the same name.

use std::collections::BTreeSet;

use rdkafka::Message;

use super::records::apply_note;
use crate::sink::AgeNote;

const KEY_PREFIX: &str = "/age/";

pub fn age_key(AgeNote { topic, partition, unix_millis }: &AgeNote) -> String {
    format!("{KEY_PREFIX}{unix_millis}/{partition}/{topic}")
}

/// Adds or removes the note in this record of the checkpoint topic, if it has one.
pub fn apply_age(notes: &mut BTreeSet<AgeNote>, record: &impl Message) {
    apply_note(notes, record, KEY_PREFIX, |key| {
        let mut parts = key.splitn(3, '/');
        let (unix_millis, partition) = (parts.next()?.parse().ok()?, parts.next()?.parse().ok()?);
        Some(AgeNote { topic: parts.next()?.to_owned(), partition, unix_millis })
    });
}
