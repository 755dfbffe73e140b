//! Which of the watched events are published, what is taken out of them, and where they go.

mod field;
mod partition;
mod redact;
mod redacted;
mod rules;
#[cfg(test)]
mod tests;
mod topic;

pub use field::FieldPath;
pub use partition::{KeyHash, Placement, place};
pub use redact::{HashKey, Redaction};
pub use redacted::Redacted;
pub use rules::{Plan, RecordValue, Rule, Rules, Spread};
pub use topic::{TopicTemplate, Topics, is_legal_topic, with_suffix};
