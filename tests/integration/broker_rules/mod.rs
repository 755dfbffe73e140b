//! What brokers reject, and their transient failures.

mod guards;
mod managed;
mod record_size;
mod topic_names;
mod topic_rules;
mod transient_errors;
