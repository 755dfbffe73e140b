//! Which of the watched events are published, what is taken out of them, and where they go.

mod ambiguous;
mod field;
mod field_counts;
mod filter;
mod partition;
mod redact;
mod redacted;
mod rename;
mod renamed;
mod rules;
mod spelling;
#[cfg(test)]
mod tests;
mod topic;
mod unconfirmed;

pub use self::field::{FieldPath, FieldUse};
pub use self::field_counts::FieldCounts;
pub use self::filter::{DocumentFilter, Verdict};
pub use self::partition::{KeyHash, Placement, place};
pub use self::redact::{HashKey, Redaction};
pub use self::redacted::Redacted;
pub use self::rename::{Rename, Renaming};
pub use self::renamed::Renamed;
pub use self::rules::{Duty, Partitioning, Plan, RecordValue, Rule, Rules};
pub use self::spelling::{NameKind, fold_case, nearest_name, other_readings};
pub use self::topic::{Contested, TopicTemplate, Topics, is_legal_topic, with_suffix};
pub use self::unconfirmed::{NO_REGEX, Purpose, UnconfirmedPattern};
