//! What `--metadata` adds to a run: the records of transactions, and heartbeats.

use anyhow::Result;
use serde_json::Value;

use crate::oracle::{ensure_true_heartbeats, ensure_whole_transactions};
use crate::records::read_binary_topic;
use crate::servers::Broker;

pub const FLAGS: [&str; 5] =
    ["--transactions", "--heartbeat", "1", "--topic-option", "message.timestamp.type=LogAppendTime"];

#[derive(Default, Clone, Copy)]
pub struct Checked {
    pub transactions: usize,
    /// Those that cover more events than the one before.
    pub heartbeats: usize,
}

pub fn check(broker: &Broker, stream: &str, topic: &str, is_exactly_once: bool) -> Result<Checked> {
    let events = read_binary_topic(broker, topic)?;
    let [ends, heartbeats] =
        ["transaction", "heartbeat"].map(|it| read_binary_topic(broker, &format!("{stream}.{it}")));
    Ok(Checked {
        transactions: ensure_whole_transactions(&events, &ends?, is_exactly_once)?,
        heartbeats: ensure_true_heartbeats(&events, &heartbeats?)?,
    })
}

/// The server's change stream has no such field.
pub fn without_place(mut event: Value) -> Value {
    event.as_object_mut().and_then(|fields| fields.shift_remove("transaction"));
    event
}
