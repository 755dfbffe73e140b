//! Conditions on shard keys. They are expressions, because a query's comparison matches only values of its own type.

use std::cmp::Ordering;

use bson::{RawArrayBuf, RawBson, RawDocumentBuf, cstr, rawbson, rawdoc};

use crate::raw::{Decoded, Document, DocumentBuf, Kind, Value};
use crate::snapshot::scan::scanner::matching;
use crate::state::{Key, KeyRange, Layout};

pub fn raw(document: &DocumentBuf) -> RawDocumentBuf {
    RawDocumentBuf::from_bytes(document.view().bytes().to_vec()).expect("a DocumentBuf is well formed")
}

pub fn literal<'a>(value: impl Into<Value<'a>>) -> RawDocumentBuf {
    raw(&DocumentBuf::of("$literal", value))
}

pub fn is_hashed(direction: Value<'_>) -> bool {
    direction.as_text().is_some()
}

pub fn is_descending(direction: Value<'_>) -> bool {
    direction.as_integer().is_some_and(|number| number < 0)
        || matches!(direction.decode(), Ok(Decoded::Double(..0.0)))
}

fn path(name: &[u8]) -> String {
    format!("${}", String::from_utf8_lossy(name))
}

/// A field's value as an index has it: a missing field is null.
fn or_null(name: &[u8]) -> RawBson {
    rawbson!({ "$ifNull": [path(name), null] })
}

/// A document's key in an index with this pattern, as an array.
fn key_of_document(pattern: &Key) -> RawArrayBuf {
    let field = |(name, direction)| {
        if is_hashed(direction) { rawbson!({ "$toHashedIndexKey": or_null(name) }) } else { or_null(name) }
    };
    pattern.fields().map(field).collect()
}

fn values_of(key: &Key) -> RawDocumentBuf {
    literal(Value::array(DocumentBuf::list(key.fields().map(|(_, value)| value)).view()))
}

/// Extends `bound` to a key of `index`. A chunk's bound lacks the fields that the index has beyond the shard key.
pub fn in_index(index: &Key, bound: &Key) -> Key {
    let mut key = bound.0.clone();
    for (name, direction) in index.fields().skip(bound.fields().count()) {
        key.push(name, if is_descending(direction) { Value::MAX_KEY } else { Value::MIN_KEY });
    }
    Key(key)
}

/// False only if the server is sure to distinguish the two keys. The server treats 1 and 1.0 as equal, also within a
/// document.
pub fn may_be_same(one: &Key, other: &Key) -> bool {
    fn documents(one: Document<'_>, other: Document<'_>) -> bool {
        one.fields().flatten().zip(other.fields().flatten()).all(|((_, one), (_, other))| values(one, other))
    }
    fn number(value: Value<'_>) -> Option<f64> {
        if let Ok(Decoded::Double(number)) = value.decode() {
            Some(number)
        } else {
            value.as_integer().map(|it| it as f64)
        }
    }
    fn values(one: Value<'_>, other: Value<'_>) -> bool {
        match (one.as_document().zip(other.as_document()), number(one).zip(number(other))) {
            (Some((one, other)), _) => documents(one, other),
            _ if one.kind() == Kind::Int64 && other.kind() == Kind::Int64 => one == other,
            (_, Some((one, other))) => one.partial_cmp(&other).is_none_or(Ordering::is_eq),
            _ => {
                one == other
                    || one.kind() != other.kind()
                    || matches!(one.kind(), Kind::Decimal | Kind::Array)
            }
        }
    }
    documents(one.0.view(), other.0.view())
}

pub fn differs_from(index: &Key, key: &Key) -> RawDocumentBuf {
    rawdoc! { "$ne": [key_of_document(index), values_of(key)] }
}

/// The sort order for documents with the same shard key, and the condition that a document comes after the document key
/// `after`.
pub fn duplicate_key_order(shard_key: &Key, after: Option<&Key>) -> (RawDocumentBuf, Option<RawDocumentBuf>) {
    let names = || [b"_id".as_slice()].into_iter().chain(shard_key.names().filter(|name| *name != b"_id"));
    let mut sort = DocumentBuf::default();
    names().for_each(|name| sort.push_int64(name, 1));
    let condition = after.map(|after| {
        let value =
            |name| after.fields().find(|&(found, _)| found == name).map_or(Value::NULL, |(_, value)| value);
        let last = DocumentBuf::list(names().map(value));
        rawdoc! { "$gt": [RawArrayBuf::from_iter(names().map(or_null)), literal(Value::array(last.view()))] }
    });
    (raw(&sort), condition)
}

/// Makes a `find` scan the index from the start of a range to `to`, for the documents that meet `condition`.
pub fn between(
    find: &mut RawDocumentBuf,
    layout: &Layout,
    KeyRange { from, greatest, .. }: &KeyRange,
    to: &Key,
    condition: Option<RawDocumentBuf>,
) {
    let mut conditions = RawArrayBuf::from_iter(condition);
    if from.is_top() {
        let mut filter = raw(&from.0);
        filter.append(cstr!("$expr"), rawdoc! { "$and": conditions });
        return matching(find, filter);
    }
    find.append(cstr!("hint"), raw(&layout.index.0));
    find.append(cstr!("min"), raw(&in_index(&layout.index, from).0));
    find.append(cstr!("max"), raw(&in_index(&layout.index, to).0));
    // mongos chooses shards by the filter alone, and cannot by a range of hashes.
    if !layout.index.begins_with_hash() {
        let greatest = greatest.iter().map(|greatest| (cstr!("$lte"), greatest));
        for (comparison, bound) in [(cstr!("$gte"), from), (cstr!("$lte"), to)].into_iter().chain(greatest) {
            // A missing field is null to the index, but less than null to an expression.
            if let Some((name, value)) = bound.fields().next().filter(|&(_, value)| value != Value::NULL) {
                let mut compared = RawDocumentBuf::new();
                compared.append(comparison, rawbson!([path(name), literal(value)]));
                conditions.push(compared);
            }
        }
    }
    matching(find, rawdoc! { "$expr": { "$and": conditions } });
}

/// A filter for the documents in some ranges of the shard key. `bounds` ascend, and alternately begin and end a range.
pub fn owned_by(shard_key: &Key, bounds: &[Key]) -> RawDocumentBuf {
    /// A binary search. `before` counts the bounds below this slice, and a key is in a range if an odd number of bounds
    /// lie at or below it.
    fn search(bounds: &[Key], before: usize) -> RawBson {
        let (below, rest) = bounds.split_at(bounds.len() / 2);
        let Some((middle, above)) = rest.split_first() else { return (before % 2 == 1).into() };
        let [below, above] = [search(below, before), search(above, before + below.len() + 1)];
        rawbson!({ "$cond": [{ "$lt": ["$$key", values_of(middle)] }, below, above] })
    }
    let bounds = bounds.split_last().filter(|(last, _)| last.is_top()).map_or(bounds, |(_, others)| others);
    rawdoc! { "$expr": { "$let": { "vars": { "key": key_of_document(shard_key) }, "in": search(bounds, 0) } } }
}
