use std::collections::BTreeSet;

use bson::spec::BinarySubtype;
use bson::{Binary, Bson, DateTime, doc};
use proptest::prelude::*;

use super::decimal::{plain_text, with_twos_complement};
use super::*;
use crate::format::JsonMode;
use crate::raw::Decimal;
use crate::raw::{Document, DocumentBuf, MAX_DEPTH, Malformed};
use crate::testing::{bytes, damaged, insert_of, on_main_stack, seeded};

const STYLES: [IdStyle; 2] = [IdStyle::Typed, IdStyle::Strings];

fn text_of(document: &[u8], style: IdStyle) -> String {
    let mut text = Vec::new();
    write_id(&mut text, Document::new(document).unwrap().at(b"_id").unwrap(), style).unwrap();
    String::from_utf8(text).unwrap()
}

fn id_text(id: &Bson, style: IdStyle) -> String {
    text_of(&bytes(&doc! { "_id": id }), style)
}

fn decimal(text: &str) -> Bson {
    Bson::Decimal128(text.parse().unwrap())
}

/// Each is in the form that equal ids are brought to.
fn ids() -> impl Strategy<Value = Bson> {
    let binary =
        |subtype| any::<[u8; 16]>().prop_map(move |bytes| Binary { subtype, bytes: bytes.to_vec() }.into());
    let scalars = prop_oneof![
        any::<i64>().prop_map(Bson::from),
        any::<i32>().prop_map(|it| (f64::from(it) + 0.5).into()),
        any::<[u8; 12]>().prop_map(|it| Bson::ObjectId(it.into())),
        (any::<i64>(), 0..40).prop_map(|(millis, shift)| DateTime::from_millis(millis >> shift).into()),
        binary(BinarySubtype::Uuid),
        binary(BinarySubtype::Generic),
        "[-0-9a{}\"\\\\\u{0}é]{0,4}".prop_map(Bson::from),
        prop::sample::select(vec![Bson::Null, true.into(), Bson::MinKey, decimal("0.1")]),
    ];
    scalars.prop_recursive(3, 6, 1, |inner| {
        prop_oneof![
            ("a|_id", inner.clone()).prop_map(|(name, value)| doc! { name: value }.into()),
            // A string that spells the key of another id.
            (inner, 0..2_usize).prop_map(|(id, style)| id_text(&id, STYLES[style]).into()),
        ]
    })
}

fn write_row(document: &[u8], encoding: RowEncoding) -> Result<Vec<u8>, Malformed> {
    let (event, shape) = (insert_of(document), Shape { columns: None, flatten: vec!["a".to_owned()] });
    let inference = Inference { shape: &shape, hides: &|_| false, hashes: &|_| false };
    let schema =
        inference.extend(None, event.change.document(), None, &Vec::from_iter(event.change.document()));
    let (writer, mut row) = (RowWriter::new(&schema, &shape, "t", None, encoding), Vec::new());
    writer.write(&mut row, &event, event.change.document(), JsonMode::Relaxed).map(|_| row)
}

proptest! {
    #![proptest_config(seeded(2048))]

    #[test]
    fn an_id_reads_back_from_its_text_so_no_two_share_one(id in ids()) {
        for style in STYLES {
            let text = id_text(&id, style);
            let read = read_id(&text, style).map(|it| bson::Document::from_reader(it.view().bytes()).unwrap());
            let relaxed = |id: &Bson| (id.clone().into_relaxed_extjson(), id.as_str().is_some());
            prop_assert_eq!(read.as_ref().and_then(|it| it.get("_id")).map(relaxed), Some(relaxed(&id)), "{}", text);
            prop_assert!(!text.contains('\0'));
        }
    }

    #[test]
    fn a_decimal_has_the_value_that_the_bson_crate_prints(bytes in any::<[u8; 16]>()) {
        let printed = Decimal::parse(&bson::Decimal128::from_bytes(bytes).to_string());
        prop_assert_eq!(Decimal::of_decimal128(bytes).map(Decimal::normalized), printed.map(Decimal::normalized));
    }

    #[test]
    fn a_damaged_document_gives_json_or_an_error(document in damaged(vec![bytes(&doc! {
        "_id": { "a": 1.5 }, "a": { "b": decimal("1.5"), "c d": [1, "é"] }, "at": DateTime::MIN, "text": "text",
    })])) {
        prop_assume!(Document::new(&document).unwrap().at(b"_id").is_some());
        for encoding in [RowEncoding::PlainJson, RowEncoding::ConnectJson { is_for_stdout: false }] {
            let row = write_row(&document, encoding);
            prop_assert!(row.iter().all(|row| serde_json::from_slice::<serde_json::Value>(row).is_ok()));
        }
    }
}

#[test]
fn ids_that_mongodb_holds_equal_have_one_text() {
    let equal_ids = [
        vec![7.into(), 7_i64.into(), 7.0.into(), decimal("7.00"), decimal("0.7E1")],
        vec![0.into(), (-0.0).into(), decimal("-0E+9")],
        vec![1.5.into(), decimal("1.50")],
        vec![1e20.into(), decimal("1E+20")],
        vec![decimal("0.1"), decimal("0.100")],
        vec![0.1.into()],
        vec![f64::NAN.into(), decimal("NaN")],
        vec!["a".into(), Bson::Symbol("a".to_owned())],
        vec![doc! { "a": [1] }.into(), doc! { "a": [1.0] }.into()],
    ];
    for style in STYLES {
        let texts_of = |ids: &Vec<Bson>| BTreeSet::from_iter(ids.iter().map(|id| id_text(id, style)));
        let texts = BTreeSet::from_iter(equal_ids.iter().map(texts_of));
        assert!(texts.len() == equal_ids.len() && texts.iter().all(|it| it.len() == 1), "{texts:?}");
    }
}

#[test]
fn ids_that_differ_only_in_invalid_utf8_keep_their_bytes() {
    for (style, byte) in STYLES.into_iter().zip([0xfe, 0xff]) {
        let mut document = DocumentBuf::default();
        document.push_text(b"_id", &[byte]);
        assert_eq!(read_id(&text_of(document.view().bytes(), style), style), Some(document));
    }
}

#[test]
fn a_decimal_fits_only_without_rounding() {
    let in_column =
        |text| Decimal::parse(text).unwrap().unscaled(5, 2).map(|unscaled| plain_text(unscaled, 2, 2));
    let expected =
        [Some("999.99"), None, Some("-0.05"), None, Some("1.50"), Some("100.00"), Some("0.00"), None];
    let found = ["999.99", "1000", "-0.05", "0.005", "1.5000", "1E+2", "0E+6000", "1E+6000"].map(in_column);
    assert_eq!(found.each_ref().map(Option::as_deref), expected);
    let encoded =
        [0, 127, 128, -1, -128, -129].map(|number| with_twos_complement(number, |bytes| hex::encode(bytes)));
    assert_eq!(encoded, ["00", "7f", "0080", "ff", "80", "ff7f"]);
}

#[test]
fn a_field_gets_the_type_that_the_values_at_hand_fit() {
    let beyond_double = Bson::from(1_i64 << 60);
    for (values, expected) in [
        (vec![3.into()], "double"),
        (vec![Bson::Null, 3_i64.into(), "text".into()], "long"),
        (vec!["n/a".into(), 1.into(), 2.5.into(), 3_i64.into()], "string"),
        (vec!["n/a".into(), 1.into(), 2.5.into(), 3_i64.into(), decimal("4")], "decimal(38,18)"),
        (vec![3_i64.into(), 3.5.into()], "double"),
        (vec![3.into(), beyond_double.clone()], "long"),
        (vec![0.5.into(), beyond_double], "decimal(38,18)"),
        (vec![3.into(), decimal("1E+25")], "decimal(38,12)"),
        (vec![decimal("1E-30"), decimal("1E+30")], "decimal(38,30)"),
    ] {
        let stored = Vec::from_iter(values.iter().map(|value| bytes(&doc! { "n": value })));
        let documents = Vec::from_iter(stored.iter().map(|it| Document::new(it).unwrap()));
        let inference = Inference { shape: &Shape::default(), hides: &|_| false, hashes: &|_| false };
        assert_eq!(
            inference.extend(None, None, None, &documents).columns[0].kind.to_string(),
            expected,
            "{values:?}"
        );
    }
}

#[test]
fn the_stored_form_of_a_schema_never_changes_and_its_avro_form_says_as_much() {
    let types =
        ["string", "boolean", "int", "long", "double", "decimal(18,2)", "timestamp", "uuid", "bytes", "json"];
    let columns = Vec::from_iter(
        types.iter().zip(0..).map(|(kind, at)| format!(r#"{{"path":"a.b{at}","type":"{kind}"}}"#)),
    );
    for ids in ["typed", "strings"] {
        let stored = format!(r#"{{"ids":"{ids}","columns":[{}]}}"#, columns.join(","));
        let schema: RowSchema = serde_json::from_str(&stored).unwrap();
        assert_eq!(serde_json::to_string(&schema).unwrap(), stored);
        let avro = avro_schema(&schema, "a-b.1c");
        assert!(apache_avro::Schema::parse(avro.clone()).is_ok(), "{avro}");
        assert_eq!(from_avro_schema(&avro), Some(schema));
    }
}

#[test]
fn nesting_past_the_limit_is_refused_in_a_column_in_rest_and_in_an_id() {
    let nested =
        |depth| (0..depth).fold(DocumentBuf::default(), |inner, _| DocumentBuf::of("x", inner.view()));
    on_main_stack(|| {
        for (name, depth) in ["_id", "column", "no column"]
            .into_iter()
            .flat_map(|it| [(it, MAX_DEPTH - 3), (it, MAX_DEPTH + 1)])
        {
            let mut document = DocumentBuf::of(name, nested(depth).view());
            document.push_int64(b"_id", 1);
            let written = write_row(document.view().bytes(), RowEncoding::Avro(1));
            assert_eq!(written.err(), (depth > MAX_DEPTH).then_some(Malformed::Depth), "{name}");
        }
    });
}
