//! What brokers refuse, and how they fail for a while.

mod guards;
mod managed;
mod passing_errors;
mod record_size;
mod topic_names;
mod topic_rules;
