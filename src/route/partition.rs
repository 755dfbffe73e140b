//! Which partitions a record goes to.

use super::{FieldPath, Partitioning};
use crate::event::{Event, Images};
use crate::format::key;
use crate::raw::{Document, DocumentBuf, Malformed, Value};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Placement {
    /// The producer hashes the record's key.
    ByKey,
    ByHash(KeyHash),
    /// The document's partition field has changed. This record is for the partition that the document left, if that
    /// differs from its new one.
    OldPartition {
        from: KeyHash,
        to: KeyHash,
    },
    Everywhere,
    /// For the delete of a sweep, which goes where the key's last record is.
    Partition(i32),
}

impl Placement {
    /// The one partition, of this many, where a record with this `key` goes. `None` if it goes to all.
    pub fn partition(self, key: &[u8], partitions: i32) -> Option<i32> {
        match self {
            Self::ByKey => Some(KeyHash::of(key).partition(partitions)),
            Self::ByHash(hash) | Self::OldPartition { from: hash, .. } => Some(hash.partition(partitions)),
            Self::Partition(partition) => Some(partition),
            Self::Everywhere => None,
        }
    }
}

/// `images` must be exact. Also returns what the document was partitioned by before the change, if that differs.
#[inline]
pub fn place(
    event: &Event<'_>,
    images: Images<'_>,
    partitioning: &Partitioning,
) -> Result<(Placement, Option<KeyHash>), Malformed> {
    match (event.change.key(), partitioning) {
        (None, _) | (_, Partitioning::Everywhere) => Ok((Placement::Everywhere, None)),
        (_, Partitioning::ByKey) => Ok((Placement::ByKey, None)),
        (Some(key), Partitioning::ByField(field)) if field.is_in_id() => {
            let key = DocumentBuf::of("_id", key.id().unwrap_or(Value::NULL));
            Ok((Placement::ByHash(hash_of(field, key.view())?), None))
        }
        (_, Partitioning::ByField(field)) => {
            let latest = event.change.document().or(images.after).or(images.before);
            let now = hash_of(field, latest.unwrap_or(Document::EMPTY))?;
            let before = images.before.map(|before| hash_of(field, before)).transpose()?;
            Ok((Placement::ByHash(now), before.filter(|&before| before != now)))
        }
    }
}

/// Hashes the value as if it were an `_id`, so that a user's orders get the same partition number as that user's own
/// document.
fn hash_of(field: &FieldPath, document: Document<'_>) -> Result<KeyHash, Malformed> {
    let mut bytes = Vec::new();
    key::write_as_id(&mut bytes, field.find(document).unwrap_or(Value::NULL))?;
    Ok(KeyHash::of(&bytes))
}

/// murmur2, as Kafka's Java client and librdkafka compute it for a key.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct KeyHash(pub u32);

impl KeyHash {
    pub fn of(key: &[u8]) -> Self {
        const SEED: u32 = 0x9747_b28c;
        const MIX: u32 = 0x5bd1_e995;
        let (words, rest) = key.as_chunks();
        let mut hash = words.iter().fold(SEED ^ key.len() as u32, |hash, &word| {
            let word = u32::from_le_bytes(word).wrapping_mul(MIX);
            hash.wrapping_mul(MIX) ^ (word ^ word >> 24).wrapping_mul(MIX)
        });
        if !rest.is_empty() {
            let word = rest.iter().rev().fold(0, |word, &byte| word << 8 | u32::from(byte));
            hash = (hash ^ word).wrapping_mul(MIX);
        }
        hash = (hash ^ hash >> 13).wrapping_mul(MIX);
        Self(hash ^ hash >> 15)
    }

    pub fn partition(self, partitions: i32) -> i32 {
        (self.0 & 0x7fff_ffff).cast_signed() % partitions
    }
}
