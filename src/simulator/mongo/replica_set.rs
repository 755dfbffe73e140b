//! Three members and one oplog.
//!
//! The log holds only the entries that will be committed. A write that is to be rolled back lives on its member alone.

use std::sync::Arc;
use std::time::Duration;

use bson::doc;
use bytes::Bytes;
use fastrand::Rng;
use tokio::sync::Notify;
use tokio::time::Instant;
use tracing::debug;

use crate::event::Timestamp;
use crate::state::SetIdentity;

const FIRST_SECOND: u32 = 1_800_000_000;
const IDLE_NOOP_INTERVAL: Duration = Duration::from_secs(10);

pub struct ReplicaSetModel {
    pub name: String,
    pub log: Vec<LogEntry>,
    pub members: [MemberModel; 3],
    pub primary: Option<usize>,
    /// It is notified whenever a member's committed entries or its state change.
    pub changed: Arc<Notify>,
    /// How many entries a majority has.
    committed: usize,
    term: i64,
    /// No entry is logged at or before this time any more.
    clock: Timestamp,
    election_due: Option<Instant>,
    began: Instant,
    written_at: Instant,
}

pub struct LogEntry {
    pub ts: Timestamp,
    pub term: i64,
    pub bytes: Bytes,
    pub kind: EntryKind,
    pub committed_at: Option<Instant>,
    /// From then on two members know it to be committed, so it can be read whichever member fails.
    pub readable_at: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum EntryKind {
    Ordinary,
    /// A cursor's filter may leave it out.
    Unwatched,
    /// A prepare, a commit or an abort.
    TransactionStep,
    ShardRemoval,
}

#[derive(Default)]
pub struct MemberModel {
    pub state: MemberStatus,
    /// How many entries of the log it has, and how many of those it knows to be committed.
    pub applied: usize,
    pub committed: usize,
    /// The entries before this one have expired from its oplog.
    pub oldest: usize,
    /// It rises with each restart.
    pub process: u8,
    /// It rises whenever the member closes all its cursors.
    pub cursor_epoch: u32,
    /// A write that it took as a primary that was cut off, and that it will roll back.
    pub doomed_write: Option<Timestamp>,
}

#[derive(Default, Clone, Copy, PartialEq, Eq)]
pub enum MemberStatus {
    #[default]
    Up,
    Down,
    Frozen {
        since: Instant,
    },
    /// It answers clients, but cannot reach the other members.
    CutOff,
}

impl ReplicaSetModel {
    pub fn new(name: &str) -> Self {
        let now = Instant::now();
        let mut set = Self {
            name: name.to_owned(),
            log: Vec::new(),
            members: Default::default(),
            primary: Some(0),
            changed: Arc::default(),
            committed: 0,
            term: 1,
            clock: Timestamp::ZERO,
            election_due: None,
            began: now,
            written_at: now,
        };
        set.log_noop("initiating set");
        set.commit_through(1);
        set.members.iter_mut().for_each(|member| (member.applied, member.committed) = (1, 1));
        set
    }

    pub fn identity(&self) -> SetIdentity {
        SetIdentity { name: self.name.clone(), id: Some(format!("id-of-{}", self.name)) }
    }

    pub fn is_writable(&self) -> bool {
        self.primary.is_some_and(|primary| self.members[primary].state == MemberStatus::Up)
    }

    pub fn last_write(&self) -> Timestamp {
        self.log[self.log.len() - 1].ts
    }

    pub fn has_committed(&self, time: Timestamp) -> bool {
        self.log[self.committed - 1].ts >= time
    }

    pub fn advance_clock(&mut self, time: Timestamp) {
        self.clock = self.clock.max(time);
    }

    /// The entries that a read with majority concern finds on this member.
    pub fn committed_on(&self, member: usize) -> &[LogEntry] {
        &self.log[self.members[member].oldest..self.members[member].committed]
    }

    pub fn append(&mut self, kind: EntryKind, entry: bson::Document) -> Timestamp {
        let ts = self.tick();
        let mut whole = doc! { "ts": ts, "t": self.term, "v": 2 };
        whole.extend(entry);
        debug!("{} logs {whole}", self.name);
        let bytes = whole.to_vec().unwrap().into();
        self.log.push(LogEntry { ts, term: self.term, bytes, kind, committed_at: None, readable_at: None });
        self.written_at = Instant::now();
        ts
    }

    pub fn log_noop(&mut self, message: &str) -> Timestamp {
        let kind = if message == "new primary" { EntryKind::Ordinary } else { EntryKind::Unwatched };
        self.append(kind, doc! { "op": "n", "ns": "", "o": { "msg": message } })
    }

    pub fn set_state(&mut self, member: usize, state: MemberStatus) {
        let member = &mut self.members[member];
        if state == MemberStatus::Down || member.doomed_write.take().is_some() {
            member.cursor_epoch += 1;
        }
        member.process += u8::from(state == MemberStatus::Down);
        member.state = state;
        self.changed.notify_waiters();
    }

    /// The primary takes a write that no other member gets, and goes on answering as the primary.
    pub fn cut_off_primary(&mut self) -> Option<usize> {
        let primary = self.primary.take_if(|primary| self.members[*primary].state == MemberStatus::Up)?;
        self.set_state(primary, MemberStatus::CutOff);
        self.members[primary].doomed_write = Some(self.tick());
        Some(primary)
    }

    /// One round of replication, and an election if one is due. Returns whether another round would do more.
    pub fn replicate(&mut self, rng: &mut Rng) -> bool {
        if !self.is_writable() && !self.elect(rng) {
            return false;
        }
        self.election_due = None;
        if self.written_at.elapsed() >= IDLE_NOOP_INTERVAL {
            self.log_noop("periodic noop");
        }
        let length = self.log.len();
        for (place, member) in self.members.iter_mut().enumerate() {
            if member.state == MemberStatus::Up && (Some(place) == self.primary || rng.u8(..4) > 0) {
                member.applied = length;
            }
        }
        let mut applied = self.members.each_ref().map(|member| member.applied);
        applied.sort_unstable();
        self.commit_through(applied[1]);

        let mut is_behind = false;
        for member in self.members.iter_mut().filter(|member| member.state == MemberStatus::Up) {
            let known = member.applied.min(self.committed);
            if member.committed < known && rng.u8(..4) > 0 {
                member.committed = known;
                self.changed.notify_waiters();
            }
            is_behind |= member.applied < length || member.committed < known;
        }
        let mut known = self.members.each_ref().map(|member| member.committed);
        known.sort_unstable();
        let newly_readable = self.log[..known[1]].iter_mut().rev().take_while(|it| it.readable_at.is_none());
        newly_readable.for_each(|entry| entry.readable_at = Some(Instant::now()));
        is_behind
    }

    fn elect(&mut self, rng: &mut Rng) -> bool {
        let due = *self
            .election_due
            .get_or_insert_with(|| Instant::now() + Duration::from_millis(rng.u64(50..2000)));
        let voters = Vec::from_iter((0..3).filter(|&member| self.members[member].state == MemberStatus::Up));
        if Instant::now() < due || voters.len() < 2 {
            return false;
        }
        (self.primary, self.term) = (rng.choice(voters), self.term + 1);
        self.log_noop("new primary");
        true
    }

    fn commit_through(&mut self, count: usize) {
        while self.committed < count {
            self.log[self.committed].committed_at = Some(Instant::now());
            self.committed += 1;
        }
    }

    fn tick(&mut self) -> Timestamp {
        self.clock =
            self.clock.max(Timestamp::new(FIRST_SECOND + self.began.elapsed().as_secs() as u32, 0)).next();
        self.clock
    }
}
