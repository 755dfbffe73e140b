//! Every entry once, from whichever member has it first.
//!
//! A cursor opens at the frontier and then reads without gaps, and the frontier only advances. So whatever a
//! member offers begins at or before the frontier, and taking the part beyond it can skip nothing.
//!
//! That holds while the members share one history. A forced reconfiguration can make a primary of a member that lacks
//! committed entries, and its cursor would then pass the frontier without having read it. But each primary has its own
//! election term, and the entries of one term are one line of history. So an offer that ends in the frontier's term
//! includes the frontier. One that ends in another term is taken only from a cursor that stood exactly at the
//! frontier. Any other cursor is opened there again, and so has to prove that its member has that entry.
//!
//! At the head of the oplog every member is read, which is what hides a frozen one. A backlog would be shipped
//! once per member, so there one member, the shipper, keeps its cursor and the others wait until it has caught
//! up, failed or stalled.

use crate::event::{Position, Timestamp};

/// A cursor this far behind the frontier is reopened there, so that a delayed member ships nothing.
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
    /// Where its cursor stood before it.
    pub from: Position,
    /// The election term in which it ends, once the cursor has read an entry.
    pub term: Option<i64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Verdict {
    /// It reaches beyond the frontier.
    pub fresh: bool,
    pub keep_cursor: bool,
}

#[derive(Debug)]
pub struct Dedup<M> {
    frontier: Position,
    /// The election term at the frontier.
    term: Option<i64>,
    shipper: Option<M>,
}

impl<M: PartialEq + Clone> Dedup<M> {
    pub fn new(start: Position) -> Self {
        Self { frontier: start, term: None, shipper: None }
    }

    pub fn frontier(&self) -> Position {
        self.frontier
    }

    pub fn has_shipper(&self) -> bool {
        self.shipper.is_some()
    }

    pub fn may_open(&self, member: &M) -> bool {
        self.shipper.as_ref().is_none_or(|shipper| shipper == member)
    }

    pub fn offer(&mut self, member: &M, offer: BatchBounds, lineage: Lineage) -> Verdict {
        let fresh = !self.frontier.has_passed(offer.through);
        if fresh {
            if lineage.term != self.term && lineage.from != self.frontier {
                self.withdraw(member);
                return Verdict { fresh: false, keep_cursor: false };
            }
            self.term = lineage.term;
        }
        self.frontier.pass(offer.through);
        if offer.backlog && fresh && self.may_open(member) {
            self.shipper = Some(member.clone());
            return Verdict { fresh, keep_cursor: true };
        }
        self.withdraw(member);
        // Zero is from a member that has yet to reach the place where its cursor starts.
        let stale = offer.through != Timestamp::ZERO
            && offer.through.seconds.saturating_add(STALE_SECONDS) < self.frontier.ts().seconds;
        Verdict { fresh, keep_cursor: !offer.backlog && !stale }
    }

    /// The member's cursor is gone.
    pub fn withdraw(&mut self, member: &M) {
        self.shipper.take_if(|shipper| shipper == member);
    }

    /// The shipper has kept the stream waiting: let the others try.
    pub fn reopen(&mut self) {
        self.shipper = None;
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
        race: Dedup<usize>,
        cursors: [Option<u32>; 3],
        published: Vec<u32>,
        shipped: u32,
    }

    impl Simulation {
        fn new() -> Self {
            let race = Dedup::new(Position::After { ts: Timestamp::new(1, 0) });
            Self { race, cursors: [Some(0); 3], published: Vec::new(), shipped: 0 }
        }

        fn reply(&mut self, member: usize, head: u32) {
            let frontier = self.race.frontier().ts().increment;
            let opened = self.race.may_open(&member).then_some(frontier);
            let Some(after) = self.cursors[member].or(opened) else { return };
            let through = head.clamp(after, after + FULL);
            self.shipped += through - after;
            let offer = BatchBounds { through: Timestamp::new(1, through), backlog: through - after == FULL };
            // There is an election after every 70 entries.
            let verdict = self.race.offer(&member, offer, lineage(after, (through / 70).into()));
            if verdict.fresh {
                self.published.extend((after + 1..=through).filter(|&entry| entry > frontier));
            }
            self.cursors[member] = verdict.keep_cursor.then_some(through);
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
                    0 => simulation.race.reopen(),
                    1 => {
                        simulation.cursors[member] = None;
                        simulation.race.withdraw(&member);
                    }
                    _ => simulation.reply(member, head),
                }
            }
            // One healthy member is enough, whatever state the others were left in.
            for _ in 0..70 {
                simulation.race.reopen();
                simulation.reply(0, 300);
            }
            prop_assert_eq!(simulation.published, (1..=300).collect::<Vec<_>>());
        }
    }

    #[test]
    fn a_backlog_is_shipped_by_one_member() {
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
        let mut race = Dedup::new(lineage(0, 1).from);
        let mut offer = |through, tie| {
            race.offer(&0, BatchBounds { through: Timestamp::new(1, through), backlog: false }, tie)
        };
        assert!(offer(5, lineage(0, 1)).fresh && offer(7, lineage(3, 1)).fresh);
        assert_eq!(offer(9, lineage(3, 2)), Verdict { fresh: false, keep_cursor: false });
        assert!(offer(9, lineage(7, 2)).fresh);
        assert!(!offer(11, lineage(7, 1)).fresh, "the old primary's entries are another history");
    }

    #[test]
    fn a_member_far_behind_loses_its_cursor() {
        let mut race = Dedup::new(Position::After { ts: Timestamp::new(100, 1) });
        let mut kept =
            |through| race.offer(&0, BatchBounds { through, backlog: false }, lineage(0, 1)).keep_cursor;
        assert!(kept(Timestamp::new(95, 1)) && kept(Timestamp::ZERO) && !kept(Timestamp::new(80, 1)));
    }
}
