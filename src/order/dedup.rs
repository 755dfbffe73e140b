//! Takes every oplog entry once, from whichever member delivers it first.
//!
//! The frontier is the position after the last entry taken. Invariant: no entry before the frontier has been skipped. A
//! cursor opens at the frontier and then reads without gaps, and the frontier only advances. So every reply begins at
//! or before the frontier, and taking the part beyond the frontier skips nothing.
//!
//! That argument holds while the members share one history. A forced reconfiguration can make a primary of a member
//! that lacks committed entries, and that member's cursor would pass the frontier without having read it. But each
//! primary has its own election term, and the entries of one term form one history. So a reply that ends in the
//! frontier's term continues from the frontier. A reply that ends in another term is taken only from a cursor that
//! stood exactly at the frontier. Any other cursor is reopened at the frontier, and so has to prove that its member has
//! that entry.
//!
//! At the head of the oplog every member is read, so a frozen member causes no delay. A backlog would then be
//! transferred once for each member. So during a backlog only one member, the catch-up source, keeps its cursor. The
//! other members wait until the catch-up source has caught up, failed or stalled.

use crate::event::{Position, Timestamp};

/// A cursor this far behind the frontier is reopened there, so that a delayed member does not send entries that were
/// already taken.
const STALE_SECONDS: u32 = 10;

/// What one reply covers.
#[derive(Debug, Clone, Copy)]
pub struct BatchBounds {
    /// The last entry that the server scanned, whether or not it passed the filter.
    pub through: Timestamp,
    /// The reply was large enough that more is likely to be waiting.
    pub backlog: bool,
}

/// What ties a reply to the entries before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Lineage {
    /// The position of the cursor before the reply.
    pub from: Position,
    /// The election term in which the reply ends, once the cursor has read an entry.
    pub term: Option<i64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct DedupOutcome {
    /// The reply reaches beyond the frontier.
    pub is_new: bool,
    pub keep_cursor: bool,
}

#[derive(Debug)]
pub struct Dedup<M> {
    frontier: Position,
    /// The election term at the frontier.
    term: Option<i64>,
    catch_up_source: Option<M>,
}

impl<M: PartialEq + Clone> Dedup<M> {
    pub fn new(start: Position) -> Self {
        Self { frontier: start, term: None, catch_up_source: None }
    }

    pub fn frontier(&self) -> Position {
        self.frontier
    }

    pub fn has_catch_up_source(&self) -> bool {
        self.catch_up_source.is_some()
    }

    pub fn may_open(&self, member: &M) -> bool {
        self.catch_up_source.as_ref().is_none_or(|catch_up_source| catch_up_source == member)
    }

    pub fn record(&mut self, member: &M, bounds: BatchBounds, lineage: Lineage) -> DedupOutcome {
        let is_new = !self.frontier.has_passed(bounds.through);
        if is_new {
            if lineage.term != self.term && lineage.from != self.frontier {
                self.cursor_closed(member);
                return DedupOutcome { is_new: false, keep_cursor: false };
            }
            self.term = lineage.term;
        }
        self.frontier.pass(bounds.through);
        if bounds.backlog && is_new && self.may_open(member) {
            self.catch_up_source = Some(member.clone());
            return DedupOutcome { is_new, keep_cursor: true };
        }
        self.cursor_closed(member);
        // A member reports zero while it has yet to reach the position at which its cursor starts.
        let stale = bounds.through != Timestamp::ZERO
            && bounds.through.seconds.saturating_add(STALE_SECONDS) < self.frontier.ts().seconds;
        DedupOutcome { is_new, keep_cursor: !bounds.backlog && !stale }
    }

    /// A member without a cursor cannot remain the catch-up source.
    pub fn cursor_closed(&mut self, member: &M) {
        self.catch_up_source.take_if(|catch_up_source| catch_up_source == member);
    }

    /// Lets the other members open cursors, because the catch-up source has kept the stream waiting.
    pub fn release_catch_up_source(&mut self) {
        self.catch_up_source = None;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    const FULL: u32 = 10;

    fn lineage(increment: u32, term: i64) -> Lineage {
        Lineage { from: Position::After { ts: Timestamp::new(1, increment) }, term: Some(term) }
    }

    /// Three members over one oplog, whose entries are numbered from 1.
    struct Simulation {
        dedup: Dedup<usize>,
        cursors: [Option<u32>; 3],
        published: Vec<u32>,
        shipped: u32,
    }

    impl Simulation {
        fn new() -> Self {
            let dedup = Dedup::new(Position::After { ts: Timestamp::new(1, 0) });
            Self { dedup, cursors: [Some(0); 3], published: Vec::new(), shipped: 0 }
        }

        fn reply(&mut self, member: usize, head: u32) {
            let frontier = self.dedup.frontier().ts().increment;
            let opened = self.dedup.may_open(&member).then_some(frontier);
            let Some(after) = self.cursors[member].or(opened) else { return };
            let through = head.clamp(after, after + FULL);
            self.shipped += through - after;
            let bounds =
                BatchBounds { through: Timestamp::new(1, through), backlog: through - after == FULL };
            // There is an election after every 70 entries.
            let outcome = self.dedup.record(&member, bounds, lineage(after, (through / 70).into()));
            if outcome.is_new {
                self.published.extend((after + 1..=through).filter(|&entry| entry > frontier));
            }
            self.cursors[member] = outcome.keep_cursor.then_some(through);
        }
    }

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn each_entry_is_published_once_whatever_the_members_do(
            steps in prop::collection::vec((0..3usize, 0..300u32, 0..10u8), 0..200),
        ) {
            let mut simulation = Simulation::new();
            for (member, head, fault) in steps {
                match fault {
                    0 => simulation.dedup.release_catch_up_source(),
                    1 => {
                        simulation.cursors[member] = None;
                        simulation.dedup.cursor_closed(&member);
                    }
                    _ => simulation.reply(member, head),
                }
            }
            // One healthy member is enough, whatever state the others were left in.
            for _ in 0..70 {
                simulation.dedup.release_catch_up_source();
                simulation.reply(0, 300);
            }
            prop_assert_eq!(simulation.published, (1..=300).collect::<Vec<_>>());
        }
    }

    #[test]
    fn a_backlog_is_read_from_one_member() {
        let mut simulation = Simulation::new();
        for turn in 0..330 {
            simulation.reply(turn % 3, 1005);
        }
        assert_eq!(simulation.published.len(), 1005);
        assert_eq!(simulation.shipped, 1005 + 2 * FULL);
        assert!(simulation.cursors.iter().all(Option::is_some), "all are read again at the head");
    }

    #[test]
    fn a_new_term_is_taken_only_from_a_cursor_at_the_frontier() {
        let mut dedup = Dedup::new(lineage(0, 1).from);
        let mut bounds = |through, tie| {
            dedup.record(&0, BatchBounds { through: Timestamp::new(1, through), backlog: false }, tie)
        };
        assert!(bounds(5, lineage(0, 1)).is_new && bounds(7, lineage(3, 1)).is_new);
        assert_eq!(bounds(9, lineage(3, 2)), DedupOutcome { is_new: false, keep_cursor: false });
        assert!(bounds(9, lineage(7, 2)).is_new);
        assert!(!bounds(11, lineage(7, 1)).is_new, "the old primary's entries are another history");
    }

    #[test]
    fn a_member_far_behind_loses_its_cursor() {
        let mut dedup = Dedup::new(Position::After { ts: Timestamp::new(100, 1) });
        let mut kept =
            |through| dedup.record(&0, BatchBounds { through, backlog: false }, lineage(0, 1)).keep_cursor;
        assert!(kept(Timestamp::new(95, 1)) && kept(Timestamp::ZERO) && !kept(Timestamp::new(80, 1)));
    }
}
