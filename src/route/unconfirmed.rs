//! A rule or an exclusion that may have been meant for another collection than its pattern matches.

use std::fmt;

use super::spelling::nearly_matches;
use crate::event::{Namespace, Pattern};

pub const NO_REGEX: &str = "a pattern is no regular expression: write `db` or `db.collection`, with `*` for any run of \
     characters (or for an odd one in a name), and commas between patterns";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Redaction,
    Exclusion,
}

/// A pattern that keeps data from being published, but only if it is spelt right.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct UnconfirmedPattern {
    pub purpose: Purpose,
    pub pattern: Pattern,
    /// See [`other_readings`](super::other_readings).
    pub other_readings: Vec<Pattern>,
}

impl UnconfirmedPattern {
    /// Whether it could have been meant for this collection.
    pub fn is_near(&self, namespace: Namespace<'_>) -> bool {
        !self.pattern.matches(namespace)
            && (nearly_matches(&self.pattern, namespace) || self.matches_if_read_otherwise(namespace))
    }

    pub fn matches_if_read_otherwise(&self, namespace: Namespace<'_>) -> bool {
        namespace.coll.is_some() && self.other_readings.iter().any(|reading| reading.matches(namespace))
    }
}

impl fmt::Display for UnconfirmedPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.purpose {
            Purpose::Redaction => write!(f, "the rule for {:?}", self.pattern.as_str()),
            Purpose::Exclusion => write!(f, "--exclude {:?}", self.pattern.as_str()),
        }
    }
}
