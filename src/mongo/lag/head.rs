//! The end of a member's oplog, as `hello` shows it to any account.

use std::time::Duration;

use crate::event::Timestamp;
use crate::failure::Result;
use crate::mongo::majority::{LONGEST_SILENCE, MAJORITY_GRACE, MajoritySymptoms, NOOP_INTERVAL};
use crate::mongo::server::Server;
use crate::order::Role;

pub struct OplogHead {
    now: u32,
    pub written: Timestamp,
    pub committed: Timestamp,
    is_primary: bool,
    knows_a_primary: bool,
}

impl OplogHead {
    pub async fn of(member: &Server) -> Result<Self> {
        let (hello, heartbeat) = member.hello().await?;
        let clock = hello.local_time.ok_or_else(|| member.unexpected_reply("it has no localTime"))?;
        Ok(Self {
            now: u32::try_from(clock.timestamp_millis() / 1000)
                .unwrap_or(0)
                .max(heartbeat.last_write.seconds),
            written: heartbeat.last_write,
            committed: heartbeat.last_committed,
            is_primary: hello.role() == Role::Primary,
            knows_a_primary: hello.knows_a_primary(),
        })
    }

    pub fn age_of(&self, ts: Timestamp) -> u32 {
        self.now.saturating_sub(ts.seconds)
    }

    /// Whether it is a secondary that lacks even the noops of an idle primary.
    pub fn has_stopped_replicating(&self) -> bool {
        !self.is_primary && self.age(self.written) > LONGEST_SILENCE
    }

    pub fn may_have_overdue_write(&self) -> bool {
        self.written > self.committed && self.age(self.committed) > MAJORITY_GRACE
    }

    /// The latest time at which the first write that is not committed can have been made, since an idle primary logs
    /// noops.
    pub fn latest_first_uncommitted(&self) -> Timestamp {
        self.written
            .min(Timestamp::new(self.committed.seconds.saturating_add(NOOP_INTERVAL.as_secs() as u32), 0))
    }

    /// `uncommitted` is the time of the first write that is not committed.
    pub fn lacks_majority(&self, uncommitted: Option<Timestamp>) -> Option<&'static str> {
        let (silence, has_uncommitted_write) = (self.age(self.committed), self.may_have_overdue_write());
        MajoritySymptoms {
            has_no_primary: !self.knows_a_primary && silence > NOOP_INTERVAL + MAJORITY_GRACE,
            has_overdue_write: has_uncommitted_write
                && uncommitted.is_some_and(|ts| self.age(ts) > MAJORITY_GRACE),
            secondaries_silent_for: (!self.is_primary && !has_uncommitted_write).then_some(silence),
        }
        .diagnose()
    }

    fn age(&self, ts: Timestamp) -> Duration {
        Duration::from_secs(self.age_of(ts).into())
    }
}
