//! Which of the watched events are published, what is taken out of them, and where they go.

mod field;
mod field_counts;
mod partition;
mod redact;
mod redacted;
mod rules;
mod spelling;
#[cfg(test)]
mod tests;
mod topic;
mod unconfirmed;

pub use field::{FieldPath, FieldUse};
pub use field_counts::FieldCounts;
pub use partition::{KeyHash, Placement, place};
pub use redact::{HashKey, Redaction};
pub use redacted::Redacted;
pub use rules::{Partitioning, Plan, RecordValue, Rule, Rules};
pub use spelling::other_readings;
pub use topic::{Contested, TopicTemplate, Topics, is_legal_topic, with_suffix};
pub use unconfirmed::{NO_REGEX, Purpose, UnconfirmedPattern};
