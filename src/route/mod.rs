//! Which of the watched events are published, what is taken out of them, and where they go.

mod doubt;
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

pub use doubt::{Doubt, NO_REGEX, Purpose};
pub use field::{FieldPath, FieldUse};
pub use field_counts::FieldCounts;
pub use partition::{KeyHash, Placement, place};
pub use redact::{HashKey, Redaction};
pub use redacted::Redacted;
pub use rules::{Plan, RecordValue, Rule, Rules, Spread};
pub use spelling::other_readings;
pub use topic::{Contested, TopicTemplate, Topics, is_legal_topic, with_suffix};
