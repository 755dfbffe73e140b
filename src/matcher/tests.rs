//! What a filter matches is compared with a real server in tests/integration/shaping/matching.rs.

use bson::doc;

use super::MatchExpression;
use crate::event::{DocumentKey, Segment, UpdateDescription};
use crate::raw::Document;
use crate::testing::bytes;

fn filter(json: &str) -> MatchExpression {
    json.parse().unwrap()
}

#[test]
fn what_is_not_supported_is_refused_by_name() {
    for (json, fact) in [
        (r#"{"a": {"$regex": "x"}}"#, "$regex"),
        (r#"{"$nor": [{"a": 1}]}"#, "$nor"),
        (r#"{"$or": [{"a": {"$elemMatch": {}}}]}"#, "$elemMatch"),
        (r#"{"$not": {"a": 1}}"#, "$not"),
        (r#"{"a": {"$not": 1}}"#, "$not takes"),
        (r#"{"a": {"$gt": 1, "b": 2}}"#, r#""b""#),
        (r#"{"a": {"b": {"$gt": 1}}}"#, "within a value"),
        (
            r#"{"a": {"$in": [{"$regularExpression": {"pattern": "x", "options": ""}}]}}"#,
            "regular expression",
        ),
        (r#"{"a": {"$in": 1}}"#, "list"),
        (r#"{"a": {"$exists": "false"}}"#, "true or false"),
        (r#"{"$and": []}"#, "one or more"),
        (r#"{"a": {"$gt": 1}, "a": {"$lt": 5}}"#, "twice"),
        (r#"{"a..b": 1}"#, "no path"),
        (r#"{"a": {"$oid": "x"}}"#, "Extended JSON"),
        ("[]", "object"),
        (&"[".repeat(100_000), "recursion"),
    ] {
        let refusal = json.parse::<MatchExpression>().unwrap_err();
        assert!(refusal.contains(fact), "{refusal}");
    }
}

#[test]
fn a_key_settles_only_what_does_not_depend_on_other_fields() {
    let key = bytes(&doc! { "tenant": "b", "zone": null, "_id": 5 });
    let verdict = |json| filter(json).matches_key(DocumentKey::Fields(Document::new(&key).unwrap()));
    assert_eq!(verdict(r#"{"tenant": "a", "total": 1}"#), Some(false));
    assert_eq!(verdict(r#"{"tenant": "b", "total": 1}"#), None);
    assert_eq!(verdict(r#"{"$or": [{"total": 1}, {"_id": {"$lt": 9}}]}"#), Some(true));
    assert_eq!(verdict(r#"{"total": {"$ne": 1}}"#), None);
    assert_eq!(verdict(r#"{"zone": {"$exists": true}}"#), None);
}

#[test]
fn an_update_affects_a_filter_unless_their_paths_part_at_a_name() {
    let affects = |path: &str| {
        let mut update = UpdateDescription::from_operators();
        update.remove(&[Segment::Name(path.as_bytes())]);
        filter(r#"{"ship.city": "x"}"#).is_affected_by(&update)
    };
    assert_eq!(["ship", "ship.city", "ship.city.name", "ship.0.zip"].map(affects), [true; 4]);
    assert_eq!(["shipped", "ship.zip", "0.city"].map(affects), [false; 3]);
}
