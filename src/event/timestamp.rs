use std::fmt;

use serde::{Deserialize, Serialize};
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

/// A cluster time, which within one replica set names at most one oplog entry.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Timestamp {
    #[serde(rename = "t")]
    pub seconds: u32,
    #[serde(rename = "i")]
    pub increment: u32,
}

impl Timestamp {
    pub const ZERO: Self = Self::new(0, 0);

    pub const fn new(seconds: u32, increment: u32) -> Self {
        Self { seconds, increment }
    }

    pub const fn from_bits(bits: u64) -> Self {
        Self::new((bits >> 32) as u32, bits as u32)
    }

    pub const fn to_bits(self) -> u64 {
        (self.seconds as u64) << 32 | self.increment as u64
    }

    pub const fn next(self) -> Self {
        Self::from_bits(self.to_bits().saturating_add(1))
    }

    pub const fn previous(self) -> Self {
        Self::from_bits(self.to_bits().saturating_sub(1))
    }

    /// The second that this time falls in, in RFC 3339.
    pub fn date(self) -> String {
        let date = OffsetDateTime::UNIX_EPOCH + time::Duration::seconds(self.seconds.into());
        date.format(&Rfc3339).expect("every 32-bit second has a four-digit year")
    }
}

/// Both the form that `--from` takes and the one that people read.
impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{} ({})", self.seconds, self.increment, self.date())
    }
}

impl From<bson::Timestamp> for Timestamp {
    fn from(ts: bson::Timestamp) -> Self {
        Self::new(ts.time, ts.increment)
    }
}

impl From<Timestamp> for bson::Timestamp {
    fn from(ts: Timestamp) -> Self {
        Self { time: ts.seconds, increment: ts.increment }
    }
}

impl From<Timestamp> for bson::Bson {
    fn from(ts: Timestamp) -> Self {
        Self::Timestamp(ts.into())
    }
}
