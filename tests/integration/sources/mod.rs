//! What is particular to the change stream as a source, to the choice of a source, and to a change of it. The full tier
//! also repeats the tests of other modules through the change stream.

mod backlogs;
mod changes;
mod faults;
mod privileges;
mod refusals;
mod unknown_entries;

use anyhow::Result;
use serde_json::Value;

use crate::fixtures::*;

const OPLOG: [&str; 2] = ["--source", "oplog"];
const CHANGE_STREAM: [&str; 2] = ["--source", "change-stream"];

fn assert_ids_ascend(events: &[Value]) {
    assert!(events.is_sorted_by(|a, b| a["_id"].as_str() < b["_id"].as_str()), "ids must rise strictly");
}

/// The source that `optail status` names, and its reason.
fn source_in_status(stream: &Stream) -> Result<(String, String)> {
    let source = &status(&stream.optail)?["source"];
    let text = |field: &str| source[field].as_str().unwrap_or_default().to_owned();
    Ok((text("name"), text("reason")))
}
