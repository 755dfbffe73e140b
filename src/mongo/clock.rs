use std::sync::{Arc, Mutex, PoisonError};

use mongodb::ClusterTime;

use crate::event::Timestamp;
use crate::raw::Document;

/// The latest cluster time that any server has sent. A server refuses to wait for a time later than its own cluster
/// time, and advances its cluster time only to a value that another server has signed. So optail gossips the signed
/// values between servers.
#[derive(Clone, Default)]
pub struct Clock(Arc<Mutex<Option<ClusterTime>>>);

impl Clock {
    pub fn advance(&self, time: Option<ClusterTime>) {
        let mut latest = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        *latest = latest.take().max(time);
    }

    pub fn advance_by_reply(&self, reply: &[u8]) {
        let time = Document::new(reply).ok().and_then(|reply| reply.at(b"$clusterTime")?.as_document());
        self.advance(time.and_then(|time| bson::deserialize_from_slice(time.bytes()).ok()));
    }

    /// The latest time without its signature, or zero.
    pub fn time(&self) -> Timestamp {
        let signed = self.latest().and_then(|latest| bson::serialize_to_document(&latest).ok());
        signed.and_then(|signed| signed.get_timestamp("clusterTime").ok()).map(Into::into).unwrap_or_default()
    }

    pub fn latest(&self) -> Option<ClusterTime> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}
