//! What brokers reject, and their transient failures.

mod compression;
mod guards;
mod managed;
mod many_topics;
mod record_size;
mod topic_names;
mod topic_rules;
mod transient_errors;
