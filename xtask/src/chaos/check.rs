//! Compares what was published with what happened.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};

pub struct Change {
    pub document: String,
    pub event: String,
}

/// Each document's changes must all come, in order, with the last one last. At least once, they may go back and
/// come again. Returns the number of repeats.
pub fn check(published: &[Change], expected: &[Change], exactly_once: bool) -> Result<usize> {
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
