//! The real binary against real servers. One test program, so that it links once and its tests share servers.

mod broker_outages;
mod certificates;
mod change_stream;
mod chaos;
mod checkpoints;
mod crashes;
mod debezium;
mod downstream;
mod exactly_once;
mod filters;
mod fixtures;
mod history;
mod images;
mod kafka;
mod kafka_security;
mod member_faults;
mod membership;
mod mongodb_security;
mod redaction;
mod replay;
mod routing;
mod start_up;
mod values;
