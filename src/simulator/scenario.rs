//! What a seed decides before anything runs: the deployment, the daemons' settings, and which faults there are.

use std::time::Duration;

use fastrand::Rng;

use super::kafka::SESSION_TIMEOUT;
use super::mongo::{DATABASE, READ_LIMIT};
use crate::config::Settings;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mode {
    Stdout,
    AtLeastOnce,
    ExactlyOnce,
    PoolStandby,
    PoolShards,
}

/// Which faults happen, and so which time bounds hold.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Profile {
    /// Faults of every kind overlap.
    Everything,
    /// The same, and at some point the oplog expires on every member. The stream must then stop, or have lost nothing.
    ExpiringHistory,
    /// One member at a time is down, frozen or cut off, and the stream must not pause.
    OneMember,
    /// One daemon of a pool at a time is killed or frozen, and the others must take over within the group's timeout.
    Failover,
    /// Daemons are only stopped by SIGTERM, which must repeat nothing.
    GracefulRestarts,
}

#[derive(Debug, Clone)]
pub struct Scenario {
    pub mode: Mode,
    pub profile: Profile,
    pub is_sharded: bool,
    pub starts_with_snapshot: bool,
    pub looks_up: bool,
    /// The topics are compacted and have tombstones, so each must equal its collection in the end.
    pub is_compacted: bool,
    /// The topics have their usual names, but by a template that could give two collections the same one.
    pub may_share_topics: bool,
    pub snapshot_rate: u32,
    pub follow: &'static str,
    /// The mean time between two writes, and between two faults.
    pub write_gap_ms: u64,
    pub fault_gap_ms: u64,
}

impl Mode {
    pub fn is_pool(self) -> bool {
        self >= Self::PoolStandby
    }

    pub fn daemons(self) -> usize {
        if self.is_pool() { 3 } else { 1 }
    }
}

impl Scenario {
    pub fn choose(rng: &mut Rng) -> Self {
        let modes = [
            Mode::Stdout,
            Mode::AtLeastOnce,
            Mode::ExactlyOnce,
            Mode::PoolStandby,
            Mode::PoolShards,
            Mode::PoolShards,
        ];
        let mode = rng.choice(modes).unwrap();
        let profile = match rng.u8(..20) {
            0 => Profile::ExpiringHistory,
            1 => Profile::OneMember,
            2 if mode.is_pool() => Profile::Failover,
            3 => Profile::GracefulRestarts,
            _ => Profile::Everything,
        };
        let is_compacted = mode != Mode::Stdout && rng.bool();
        Self {
            mode,
            is_compacted,
            profile,
            is_sharded: mode == Mode::PoolShards || rng.bool(),
            starts_with_snapshot: rng.u8(..3) > 0 || is_compacted,
            looks_up: rng.u8(..4) == 0 || is_compacted,
            snapshot_rate: rng.choice([5, 20, 100]).unwrap(),
            follow: if profile == Profile::Everything {
                rng.choice(["all", "all", "primary", "secondary"]).unwrap()
            } else {
                "all"
            },
            write_gap_ms: rng.choice([60, 200, 600]).unwrap(),
            fault_gap_ms: rng.choice([150, 300, 1000]).unwrap(),
            may_share_topics: is_compacted && rng.bool(),
        }
    }

    /// `--pool shards` does not keep a change of shard key in order, and says so.
    pub fn changes_shard_keys(&self) -> bool {
        self.is_sharded && self.mode != Mode::PoolShards
    }

    /// The longest that a change may take from its majority commit to the consumer.
    pub fn delay_bound(&self) -> Option<Duration> {
        match self.profile {
            // Changes wait for a page that is being read from the faulty member.
            Profile::OneMember if self.starts_with_snapshot => Some(READ_LIMIT + Duration::from_secs(1)),
            Profile::OneMember => Some(Duration::from_secs(1)),
            Profile::Failover => Some(SESSION_TIMEOUT + Duration::from_millis(1500)),
            _ => None,
        }
    }

    /// The stream then skips changes, and only the topics' last state can be checked.
    pub fn goes_on_after_gap(&self) -> bool {
        self.is_compacted && self.profile == Profile::ExpiringHistory
    }

    pub fn may_repeat(&self) -> bool {
        self.mode <= Mode::AtLeastOnce && self.profile != Profile::GracefulRestarts
    }

    /// `mode` differs from the scenario's while a pool has given way to another kind of daemon.
    pub fn settings(&self, mode: Mode) -> Settings {
        let rate = self.snapshot_rate.to_string();
        let mut flags = vec!["--include", DATABASE, "--follow", self.follow, "--snapshot-rate", &rate];
        flags.extend(if self.starts_with_snapshot { ["--from", "snapshot"] } else { ["--from", "now"] });
        flags.extend(if self.looks_up { ["--full-document", "lookup"] } else { ["--full-document", "off"] });
        flags.extend(self.is_compacted.then_some("--tombstones"));
        flags.extend(self.may_share_topics.then_some("--topic={name}.db.{coll}"));
        flags.extend(self.goes_on_after_gap().then_some("--on-history-lost=snapshot"));
        flags.extend_from_slice(match mode {
            Mode::Stdout => &[],
            Mode::AtLeastOnce => &["--kafka", "model"],
            Mode::ExactlyOnce => &["--kafka", "model", "--delivery", "exactly-once"],
            Mode::PoolStandby => &["--kafka", "model", "--pool", "standby"],
            Mode::PoolShards => &["--kafka", "model", "--pool", "shards", "--key", "id"],
        });
        let mut settings = crate::testing::settings(&flags);
        settings.resolve_names(&|_| None).unwrap();
        settings
    }
}
