//! Which member to read when only one is read.

use crate::event::Timestamp;

/// An idle replica set writes only every 10 seconds, so a healthy secondary can briefly seem that far behind.
pub const MAX_LAG_SECONDS: u32 = 15;

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Follow {
    /// Every member that holds data; whichever has an entry first supplies it
    All,
    /// The primary, whichever member that is
    Primary,
    /// One secondary
    Secondary,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Primary,
    Secondary,
    /// A secondary that is kept behind on purpose.
    Delayed,
    /// Unreachable, or in a state in which it serves no reads.
    Unavailable,
}

#[derive(Debug, Clone, Copy)]
pub struct Candidate {
    pub role: Role,
    pub last_write: Timestamp,
    pub is_current: bool,
    pub is_failing: bool,
    pub lacks_history: bool,
}

/// The index of the member to read. A member in another role is chosen only if every member in the wanted role lacks
/// the history.
pub fn choose(wanted: Role, candidates: &[Candidate]) -> Option<usize> {
    let mut of_wanted_role = candidates.iter().filter(|candidate| candidate.role == wanted).peekable();
    let any_role_will_do =
        of_wanted_role.peek().is_some() && of_wanted_role.all(|candidate| candidate.lacks_history);
    let newest = candidates.iter().map(|candidate| candidate.last_write.seconds).max()?;
    let eligible = candidates.iter().enumerate().filter(|(_, candidate)| {
        !candidate.lacks_history
            && (candidate.role == wanted || (any_role_will_do && candidate.role != Role::Unavailable))
    });
    let best = eligible.max_by_key(|(_, candidate)| {
        let keeps_up = newest - candidate.last_write.seconds <= MAX_LAG_SECONDS;
        (!candidate.is_failing, keeps_up, candidate.is_current, candidate.last_write)
    });
    best.map(|(index, _)| index)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn member(role: Role, last_write: u32) -> Candidate {
        let last_write = Timestamp::new(last_write, 1);
        Candidate { role, last_write, is_current: false, is_failing: false, lacks_history: false }
    }

    #[test]
    fn the_current_secondary_is_kept_until_it_lags_or_fails() {
        let current = Candidate { is_current: true, ..member(Role::Secondary, 95) };
        let chosen = |current| {
            choose(Role::Secondary, &[member(Role::Primary, 100), current, member(Role::Secondary, 100)])
        };
        assert_eq!(chosen(current), Some(1));
        assert_eq!(chosen(Candidate { is_failing: true, ..current }), Some(2));
        assert_eq!(chosen(Candidate { last_write: Timestamp::new(50, 1), ..current }), Some(2));
    }

    #[test]
    fn another_role_stands_in_only_for_lost_history() {
        assert_eq!(choose(Role::Primary, &[member(Role::Unavailable, 1), member(Role::Secondary, 1)]), None);
        assert_eq!(choose(Role::Secondary, &[member(Role::Primary, 1), member(Role::Delayed, 1)]), None);
        let short_oplog = Candidate { lacks_history: true, ..member(Role::Primary, 1) };
        assert_eq!(choose(Role::Primary, &[short_oplog, member(Role::Secondary, 1)]), Some(1));
    }
}
