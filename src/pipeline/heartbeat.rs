//! With `--heartbeat`, says at intervals up to which time all has been delivered.
//!
//! Invariant: a heartbeat's time comes from checkpoints that were committed before the heartbeat was made. Kafka keeps no
//! order between topics, not even for the records of one transaction, so any later time could reach a consumer before its
//! events do.

use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use crate::config::Settings;
use crate::event::{EventId, Timestamp};
use crate::format::metadata::Metadata;
use crate::route::Placement;
use crate::runtime::unix_millis;
use crate::sink::{MetadataRoute, Records};

/// A pool's time takes several looks to settle, so they are made more often than heartbeats.
const LOOK_INTERVAL: Duration = Duration::from_millis(500);

pub struct Heartbeats<'a> {
    stream_name: &'a str,
    route: MetadataRoute,
    interval: Duration,
    due: Instant,
    next_look: Instant,
    /// It is repeated while no later time is known, so that consumers can tell a busy stream from a dead one.
    delivered: Option<Timestamp>,
}

impl<'a> Heartbeats<'a> {
    pub fn new(settings: &'a Settings, route: MetadataRoute) -> Option<Self> {
        Some(Self {
            stream_name: &settings.name,
            route,
            interval: settings.heartbeat?,
            due: Instant::now(),
            next_look: Instant::now(),
            delivered: None,
        })
    }

    pub async fn until_due(&self) {
        sleep_until(self.next_look).await;
    }

    /// `None` unless one is due, and there has been a time to tell of.
    pub fn next(&mut self, delivered: impl FnOnce() -> Option<Timestamp>) -> Option<Records> {
        let now = Some(Instant::now()).filter(|&now| now >= self.next_look)?;
        (self.next_look, self.delivered) = (now + LOOK_INTERVAL, self.delivered.max(delivered()));
        let (time, mut records) = (self.delivered.filter(|_| now >= self.due)?, Records::default());
        self.due = now + self.interval;
        let heartbeat = Metadata::heartbeat(self.stream_name, time, unix_millis());
        self.route.append(&mut records, heartbeat, EventId::of_snapshot(time, 0, 0), Placement::Partition(0));
        Some(records)
    }
}
