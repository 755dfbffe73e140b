use bson::spec::BinarySubtype;
use bson::{Bson, doc};
use proptest::prelude::*;

use super::text::{write_if_plain, write_quoted};
use super::{Json, JsonMode};
use crate::raw::{Document, DocumentBuf, MAX_DEPTH, Malformed};
use crate::testing::{bytes, damaged, on_main_stack, seeded};

fn written(document: &[u8], mode: JsonMode) -> Result<String, Malformed> {
    let mut out = Vec::new();
    Json::new(&mut out, mode).document(Document::new(document)?)?;
    Ok(String::from_utf8(out).unwrap())
}

fn value(value: impl Into<Bson>, mode: JsonMode) -> String {
    let json = written(&bytes(&doc! { "v": value.into() }), mode).unwrap();
    json[r#"{"v":"#.len()..json.len() - 1].to_owned()
}

fn every_type() -> bson::Document {
    doc! {
        "double": -1.5, "string": "a\"\\\n\u{1}é", "document": { "": [1, 2_i64] }, "null": null, "bool": true,
        "binary": bson::Binary { subtype: BinarySubtype::BinaryOld, bytes: vec![1, 2] },
        "id": bson::oid::ObjectId::from_bytes([0xab; 12]),
        "date": bson::DateTime::from_millis(1),
        "regex": bson::Regex { pattern: "^a".try_into().unwrap(), options: "im".try_into().unwrap() },
        "code": Bson::JavaScriptCode("f()".into()),
        "scoped": bson::JavaScriptCodeWithScope { code: "x".into(), scope: doc! { "x": 1 } },
        "symbol": Bson::Symbol("s".into()),
        "ts": bson::Timestamp { time: u32::MAX, increment: 1 },
        "decimal": "19.90".parse::<bson::Decimal128>().unwrap(),
        "undefined": Bson::Undefined, "min": Bson::MinKey, "max": Bson::MaxKey,
    }
}

#[test]
fn canonical_json_reads_back_as_the_same_bytes() {
    let json = written(&bytes(&every_type()), JsonMode::Canonical).unwrap();
    let read = Bson::try_from(serde_json::from_str::<serde_json::Value>(&json).unwrap()).unwrap();
    assert_eq!(bytes(read.as_document().unwrap()), bytes(&every_type()));
}

#[test]
fn a_byte_that_is_not_plain_is_found_at_any_place_in_text_of_any_length() {
    for length in 1..50 {
        for (place, byte) in (0..length).flat_map(|place| (0..=u8::MAX).map(move |byte| (place, byte))) {
            let mut text = Vec::from_iter((b'#'..).take(length));
            text[place] = byte;
            let expected = matches!(byte, b' '..=b'~') && !matches!(byte, b'"' | b'\\');
            let mut out = Vec::new();
            assert_eq!(write_if_plain(&mut out, &text), expected, "{byte} at {place} of {length}");
            assert_eq!(out, if expected { text.as_slice() } else { &[] });

            out.clear();
            assert_eq!(write_quoted(&mut out, &text), byte.is_ascii());
            assert_eq!(serde_json::from_slice::<String>(&out).unwrap(), String::from_utf8_lossy(&text));
        }
    }
}

#[test]
fn relaxed_doubles_stay_doubles_and_stay_json() {
    for (number, json) in [
        (1.0, "1.0"),
        (-0.0, "-0.0"),
        (5e-324, "5e-324"),
        (-f64::NAN, r#"{"$numberDouble":"NaN"}"#),
        (f64::NEG_INFINITY, r#"{"$numberDouble":"-Infinity"}"#),
    ] {
        assert_eq!(value(number, JsonMode::Relaxed), json);
    }
}

#[test]
fn a_date_is_readable_only_from_1970_to_9999() {
    for (millis, json) in [
        (0, r#""1970-01-01T00:00:00Z""#),
        (253_402_300_799_999, r#""9999-12-31T23:59:59.999Z""#),
        (253_402_300_800_000, r#"{"$numberLong":"253402300800000"}"#),
        (-1, r#"{"$numberLong":"-1"}"#),
        (i64::MIN, r#"{"$numberLong":"-9223372036854775808"}"#),
    ] {
        assert_eq!(
            value(bson::DateTime::from_millis(millis), JsonMode::Relaxed),
            format!(r#"{{"$date":{json}}}"#)
        );
    }
}

#[test]
fn invalid_utf8_is_replaced_in_names_and_values_and_is_noticed() {
    let mut document = DocumentBuf::default();
    document.push_text(b"n\xff", b"cut \xe2\x82");
    let mut out = Vec::new();
    let mut json = Json::new(&mut out, JsonMode::Relaxed);
    json.text("\u{fffd}".as_bytes());
    assert!(!json.repaired_text(), "a stored U+FFFD is valid");
    json.document(document.view()).unwrap();
    assert!(json.repaired_text());
    assert!(out.ends_with("{\"n\u{fffd}\":\"cut \u{fffd}\"}".as_bytes()));
}

#[test]
fn nesting_is_followed_to_the_limit_and_no_further() {
    let nested =
        |levels| (1..levels).fold(DocumentBuf::default(), |inner, _| DocumentBuf::of("a", inner.view()));
    let write =
        move |levels| written(nested(levels).view().bytes(), JsonMode::Relaxed).map(|json| json.len());
    // The stack of a main thread, which is where events are formatted.
    let outcomes = on_main_stack(|| [MAX_DEPTH, MAX_DEPTH + 1].map(write));
    assert_eq!(outcomes, [Ok(6 * (MAX_DEPTH - 1) + 2), Err(Malformed::Depth)]);
}

proptest! {
    #![proptest_config(seeded(10_000))]

    #[test]
    fn damaged_bson_gives_an_error_or_valid_json(document in damaged(vec![bytes(&every_type())])) {
        for json in [JsonMode::Relaxed, JsonMode::Canonical].into_iter().flat_map(|mode| written(&document, mode)) {
            prop_assert!(serde_json::from_str::<serde_json::Value>(&json).is_ok(), "{}", json);
        }
    }

    #[test]
    fn every_double_reads_back_exactly(number in any::<u64>().prop_map(f64::from_bits)) {
        prop_assume!(number.is_finite());
        let read: f64 = serde_json::from_str(&value(number, JsonMode::Relaxed)).unwrap();
        prop_assert_eq!(read.to_bits(), number.to_bits());
    }

    #[test]
    fn a_readable_date_names_its_instant(millis in 0..253_402_300_800_000_i64) {
        let json: serde_json::Value =
            serde_json::from_str(&value(bson::DateTime::from_millis(millis), JsonMode::Relaxed)).unwrap();
        let read = bson::DateTime::parse_rfc3339_str(json["$date"].as_str().unwrap()).unwrap();
        prop_assert_eq!(read.timestamp_millis(), millis);
    }
}
