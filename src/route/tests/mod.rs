mod sources;

use bson::{Document, doc};
use proptest::prelude::*;

use super::{FieldPath, HashKey, Redaction};
use crate::oplog;
use crate::raw;
use crate::testing::{bytes, damaged, seeded};

/// `printf alice | openssl dgst -sha256 -hmac secret`
const ALICE: &str = "4360c67bc81025114044578d7c4e8e0f02fd0cae99f22d603390e8f9dc9888f8";

fn redaction(keep: Option<&[&str]>, drop: &[&str], hash: &[&str]) -> Redaction {
    let paths = |texts: &[&str]| Vec::<FieldPath>::from_iter(texts.iter().map(|text| text.parse().unwrap()));
    let key = HashKey::new("secret");
    Redaction::new(keep.map(paths).as_deref(), paths(drop).iter(), paths(hash).iter(), Some(&key)).unwrap()
}

fn through(
    redact: impl Fn(raw::Document<'_>) -> Result<raw::DocumentBuf, raw::Malformed>,
    input: Document,
) -> Document {
    Document::from_reader(redact(raw::Document::new(&bytes(&input)).unwrap()).unwrap().view().bytes())
        .unwrap()
}

#[test]
fn paths_pass_through_arrays_and_through_names_with_dots() {
    let rules = redaction(None, &["card.number"], &["people"]);
    let input = doc! {
        "card": [{ "number": 1, "kind": "a" }, [{ "number": 2 }], 3],
        "card.number": 4,
        "people": { "names": ["alice", null] },
    };
    let expected = doc! { "card": [{ "kind": "a" }, [{}], 3], "people": { "names": [ALICE, null] } };
    assert_eq!(through(|it| rules.document(it), input), expected);
}

#[test]
fn keep_leaves_the_id_and_no_scalar_on_the_way_to_a_kept_field() {
    let rules = redaction(Some(&["a.x", "b.x", "c"]), &["c.y"], &["d"]);
    let input = doc! { "_id": { "k": 1 }, "a": "text", "b": ["text", { "x": 1, "y": 2 }], "c": { "y": 1, "z": 2 }, "d": "alice", "e": 1 };
    let expected = doc! { "_id": { "k": 1 }, "b": [null, { "x": 1 }], "c": { "z": 2 }, "d": ALICE };
    assert_eq!(through(|it| rules.document(it), input), expected);

    let update = doc! { "$v": 2, "diff": { "u": { "a": "text", "e": 2 } } };
    assert_eq!(through(|it| rules.update(it), update), doc! { "$v": 2, "diff": { "d": { "a": null } } });
}

#[test]
fn set_and_unset_are_redacted_above_at_and_below_the_field() {
    let rules = redaction(None, &["a.b"], &["h"]);
    let update = doc! {
        "$set": { "a": { "b": 1, "c": 2 }, "a.b": 3, "a.0.b.x": 4, "a.1": { "b": 5 }, "h.2.x": "alice" },
        "$unset": { "a.b.name": true, "z": true },
    };
    let expected = doc! { "$set": { "a": { "c": 2 }, "a.1": {}, "h.2.x": ALICE }, "$unset": { "z": null } };
    assert_eq!(through(|it| rules.update(it), update), expected);
}

#[test]
fn drop_and_hash_ignore_letter_case_and_keep_does_not() {
    let rules = redaction(Some(&["card", "name"]), &["CARD.Number"], &["Почта"]);
    let input =
        doc! { "card": { "NUMBER": 1, "number": 2, "kind": 3 }, "Card": 4, "Name": 5, "ПОЧТА": "alice" };
    assert_eq!(through(|it| rules.document(it), input), doc! { "card": { "kind": 3 }, "ПОЧТА": ALICE });

    let update = doc! { "$set": { "card.0.nUmber": 1, "почта.1": "alice" } };
    assert_eq!(through(|it| rules.update(it), update), doc! { "$set": { "почта.1": ALICE } });
}

#[test]
fn a_path_that_could_match_nothing_is_refused() {
    for path in ["", "a..b", "a. b", "items.0.price", "items.*.price", "items.$.price", "items[].price"] {
        assert!(path.parse::<FieldPath>().is_err(), "{path}");
    }
}

fn updates() -> Vec<Vec<u8>> {
    let array = doc! { "a": true, "l": 3, "u0": { "b": 1 }, "s1": { "i": { "b": [1] } } };
    vec![bytes(&doc! { "$v": 2, "diff": { "d": { "x": false }, "u": { "h": 1 }, "sa": array } })]
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn a_damaged_update_is_redacted_or_applied_without_a_panic(update in damaged(updates())) {
        let update = raw::Document::new(&update).unwrap();
        let before = bytes(&doc! { "x": 1, "a": [1, { "c": 2 }] });
        let redacted = redaction(Some(&["a.c"]), &["a.b"], &["h"]).update(update);
        let applied = oplog::apply(raw::Document::new(&before).unwrap(), update);
        for made in redacted.iter().chain(&applied) {
            prop_assert!(raw::Document::new(made.view().bytes()).is_ok());
        }
    }
}
