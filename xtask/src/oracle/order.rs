//! Compares what was published with what happened, document by document.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::{ServerTraits, comparable};

#[derive(Debug)]
pub struct Comparison {
    pub repeats: usize,
    /// Documents that a transaction moved between shards.
    pub moved: usize,
    /// Their changes that came before their own shard's commit.
    pub pulled_forward: usize,
}

struct Change {
    document: String,
    event: String,
}

/// Like [`ensure_same_per_key`], in an order that also suits a consumer who goes by `_id` alone.
pub fn ensure_same_per_document(
    published: &[Value],
    expected: &[Value],
    server: ServerTraits,
    exactly_once: bool,
) -> Result<Comparison> {
    let comparison = ensure_same_per_key(published, expected, server, exactly_once)?;
    let (mut seen, mut exists) = (HashSet::new(), HashMap::new());
    for event in published.iter().filter(|event| seen.insert(event["_id"].to_string())) {
        let existed = exists.insert(by_id(event), event["operationType"] != "delete");
        let history = || Value::from_iter(published.iter().filter(|it| by_id(it) == by_id(event)).cloned());
        let is_in_order = existed != Some(event["operationType"] == "insert");
        ensure!(is_in_order, "out of order for its _id: {} among {}", event["_id"], history());
    }
    Ok(comparison)
}

/// The events of each `documentKey` must be the server's, apart from the times of those that go with a move to another
/// shard.
pub fn ensure_same_per_key(
    published: &[Value],
    expected: &[Value],
    server: ServerTraits,
    exactly_once: bool,
) -> Result<Comparison> {
    let in_transaction = |event: &Value| {
        let session = Value::from_iter(["id", "txnUUID"].map(|field| event["lsid"][field].clone()));
        event["lsid"].is_object().then(|| format!("{session} {} {}", event["txnNumber"], by_id(event)))
    };
    let those = |operation| expected.iter().filter(move |event| event["operationType"] == operation);
    let deleted: HashSet<_> = those("delete").filter_map(in_transaction).collect();
    let moved: HashSet<_> =
        those("insert").filter_map(in_transaction).filter(|it| deleted.contains(it)).collect();
    let change = |event: &Value| {
        let mut event = event.clone();
        if event["operationType"] != "insert" && in_transaction(&event).is_some_and(|it| moved.contains(&it))
        {
            (event["clusterTime"], event["wallTime"]) = (Value::Null, Value::Null);
        }
        Ok(Change {
            document: format!("{} {}", event["ns"], event["documentKey"]),
            event: comparable(&event, server)?,
        })
    };
    let [ours, theirs] =
        [published, expected].map(|events| events.iter().map(change).collect::<Result<Vec<_>>>());
    let repeats = check(&ours?, &theirs?, exactly_once)?;

    let timed: HashSet<_> = expected.iter().map(|event| comparable(event, server)).collect::<Result<_>>()?;
    let pulled_forward =
        published.iter().filter(|it| comparable(it, server).is_ok_and(|it| !timed.contains(&it))).count();
    Ok(Comparison { repeats, moved: moved.len(), pulled_forward })
}

fn by_id(event: &Value) -> String {
    format!("{} {}", event["ns"], event["documentKey"]["_id"])
}

/// Each document's changes must all come, in order, with the last one last. With at-least-once delivery, they may go
/// back and come again. Returns the number of repeats.
fn check(published: &[Change], expected: &[Change], exactly_once: bool) -> Result<usize> {
    let mut totals: HashMap<&str, usize> = HashMap::new();
    let mut ordinals = HashMap::new();
    for change in expected {
        let total = totals.entry(&change.document).or_default();
        ordinals.insert(&change.event, *total);
        *total += 1;
    }

    let mut due: HashMap<&str, usize> = HashMap::new();
    for Change { document, event } in published {
        let ordinal = *ordinals.get(event).with_context(|| format!("not in the change stream: {event}"))?;
        let due = due.insert(document, ordinal + 1).unwrap_or(0);
        ensure!(ordinal <= due, "lost or out of order: change {due} of {document}, before {event}");
        ensure!(ordinal == due || !exactly_once, "repeated: {event}");
    }
    for (document, total) in totals {
        ensure!(due.get(document) == Some(&total), "lost or out of order: the last change of {document}");
    }
    Ok(published.len() - expected.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `a1` is the first change of document `a`.
    fn verdict(published: &str, exactly_once: bool) -> String {
        let changes = |text: &str| {
            Vec::from_iter(
                text.split(' ').map(|it| Change { document: it[..1].to_owned(), event: it.to_owned() }),
            )
        };
        match check(&changes(published), &changes("a1 b1 a2 a3"), exactly_once) {
            Ok(repeats) => format!("{repeats} repeats"),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn each_kind_of_damage_is_caught() {
        assert_eq!(verdict("b1 a1 a2 a3", true), "0 repeats");
        assert_eq!(verdict("a1 a2 b1 a1 a2 a3", false), "2 repeats");
        assert!(verdict("a1 a2 a2 a3 b1", true).starts_with("repeated"));
        assert!(verdict("a1 a2 a9 a3 b1", false).starts_with("not in the change stream"));
        for damaged in ["a1 a3 b1", "a1 a2 a3", "a1 a2 b1", "a2 a1 a3 b1", "a1 a2 a3 a2 b1"] {
            assert!(verdict(damaged, false).starts_with("lost or out of order"), "{damaged}");
        }
    }
}
