//! The filter for the entries that count as lag. The stream delivers these at once, while it may leave others until an
//! idle shard's next noop.
//!
//! The filter only measures, so unlike the tail's query it may miss a rare entry. It must not match an entry that gives
//! no event, or an idle stream would seem to lag.

use bson::{Document, doc};

use crate::event::{Filter, Pattern};

const INTERNAL: &str = r"(?:admin|config|local)\..*|[^.]*\.system\..*";

pub fn watched_entries(filter: &Filter) -> Document {
    let any_of = |patterns: &[Pattern]| Vec::from_iter(patterns.iter().map(expression));
    let (mut included, mut excluded) = (any_of(&filter.include), any_of(&filter.exclude));
    included.extend(included.is_empty().then(|| ".*".to_owned()));
    excluded.push(INTERNAL.to_owned());
    let watched = format!(r"(?s)^(?!(?:{})\z)(?:{})\z", excluded.join("|"), included.join("|"));

    let write = doc! { "op": { "$in": ["i", "u", "d"] }, "ns": { "$regex": &watched }, "fromMigrate": { "$ne": true } };
    // A drop names its database in one field, and its collection in another.
    let database = doc! { "$arrayElemAt": [{ "$split": ["$ns", "."] }, 0] };
    let dropped = doc! { "$concat": [database, ".", { "$convert": { "input": "$o.drop", "to": "string", "onError": "" } }] };
    let commands = [
        doc! { "o.applyOps": { "$elemMatch": &write }, "o.prepare": { "$ne": true }, "o.partialTxn": { "$ne": true } },
        // The last entry of a cross-shard or a large transaction does not show what the transaction wrote.
        doc! { "o.commitTransaction": { "$exists": true } },
        doc! { "o.applyOps": { "$exists": true }, "o.count": { "$exists": true }, "o.prepare": { "$ne": true } },
        doc! { "o.renameCollection": { "$regex": &watched } },
        doc! { "o.drop": { "$exists": true }, "$expr": { "$regexMatch": { "input": dropped, "regex": &watched } } },
    ];
    doc! { "$or": [write, { "op": "c", "fromMigrate": { "$ne": true }, "$or": commands.as_slice() }] }
}

fn expression(pattern: &Pattern) -> String {
    let (database, collection) = pattern.as_str().split_once('.').unwrap_or((pattern.as_str(), "*"));
    let translate = |name: &str, wildcard: &str| {
        String::from_iter(name.chars().map(|letter| match letter {
            '*' => wildcard.to_owned(),
            _ if letter.is_ascii() && !letter.is_ascii_alphanumeric() => format!(r"\x{:02x}", letter as u8),
            _ => letter.to_string(),
        }))
    };
    format!(r"{}\.{}", translate(database, "[^.]*"), translate(collection, ".*"))
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_the_star_of_a_pattern_is_special() {
        let expression = |pattern: &str| super::expression(&pattern.parse().unwrap());
        assert_eq!(expression("s*"), r"s[^.]*\..*");
        assert_eq!(expression("a.b.(é|*"), r"a\.b\x2e\x28é\x7c.*");
    }
}
