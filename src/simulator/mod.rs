//! A deterministic simulation of whole deployments, on one thread and in virtual time.
//!
//! The daemons are the real pipeline, oplog source, snapshotter, fencing and pool. Only what lies behind the traits
//! `OplogMember`, `Router`, `Collections`, `KafkaCluster`, `Sink` and `CheckpointStore` is a model. One seed decides the
//! scenario, the writes, the faults and every delay, so a seed replays exactly. docs/testing.md says what is checked,
//! and what the models leave out.

mod checker;
mod daemon;
mod faults;
mod host;
mod kafka;
mod link;
mod mirror;
mod mongo;
mod regressions;
mod run;
mod scenario;
mod tests;
mod world;
