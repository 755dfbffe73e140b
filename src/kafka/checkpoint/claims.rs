//! Claims as the checkpoint topic holds them, and the checkpoints that a daemon wrote after another's claim.

use rdkafka::Message;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::kafka::wire::header;

pub const CLAIM_KEY: &str = "/claim";
/// On a checkpoint of at-least-once delivery: the token of its writer's claim.
pub const CLAIM_HEADER: &str = "optail.claim";
/// With the token: the offset before which the writer had found no later claim.
pub const CHECKED_TO_HEADER: &str = "optail.checked-to";

/// What the records so far, taken in order, say about claims.
#[derive(Default)]
pub struct ClaimSearch {
    /// Its token.
    pub last_claim: Option<Vec<u8>>,
    /// Each as its offset and its [`digest`].
    pub first_record: Option<(i64, u64)>,
    pub last_record: Option<(i64, u64)>,
}

impl ClaimSearch {
    pub fn apply(&mut self, record: &impl Message) {
        if let Some(token) = record.payload().filter(|_| record.key() == Some(CLAIM_KEY.as_bytes())) {
            self.last_claim = Some(token.to_vec());
        }
        let digest = digest(record.payload().unwrap_or_default(), header(record, CLAIM_HEADER));
        self.last_record = Some((record.offset(), digest));
        self.first_record = self.first_record.or(self.last_record);
    }

    /// The search must have begun no later than the checkpoint's [`checked_to`].
    pub fn is_late(&self, checkpoint: &impl Message) -> bool {
        let writer = header(checkpoint, CLAIM_HEADER);
        writer.zip(self.last_claim.as_deref()).is_some_and(|(writer, newest)| writer != newest)
    }
}

/// It covers the writer's token too, as two daemons can write equal checkpoints.
pub fn digest(value: &[u8], writer: Option<&[u8]>) -> u64 {
    xxh3_64_with_seed(value, writer.map_or(0, xxh3_64))
}

/// No claim before this offset can make the checkpoint late.
pub fn checked_to(checkpoint: &impl Message) -> i64 {
    let stated = header(checkpoint, CHECKED_TO_HEADER).and_then(|it| str::from_utf8(it).ok()?.parse().ok());
    match stated {
        // Such an offset is one of an earlier topic of this name.
        Some(offset) if offset > checkpoint.offset() => 0,
        stated => stated.unwrap_or(checkpoint.offset()),
    }
}
