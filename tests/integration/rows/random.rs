//! Random documents, rebuilt from their rows in Avro.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bson::spec::BinarySubtype;
use bson::{Binary, DateTime};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use xtask::workload::values;

use super::*;

const ROUNDS: i32 = 12;
const DOCUMENTS_A_ROUND: i32 = 150;
const FLATTENED: &str = "flat";

/// Each round brings new names, and any name may have a value of any type.
fn random_document(rng: &mut StdRng, round: i32, serial: i32) -> Document {
    let fields = |rng: &mut StdRng| {
        let mut document = values::document(rng, 2);
        for _ in 0..5 {
            let name = format!(
                "{}{}",
                if rng.random_bool(0.9) { 'f' } else { 'F' },
                rng.random_range(0..4 * (round + 1))
            );
            document.insert(name, values::value(rng, 2));
        }
        document
    };
    let mut document = fields(rng);
    document.insert(FLATTENED, if rng.random_bool(0.8) { fields(rng).into() } else { values::value(rng, 0) });
    document.insert("_id", values::id(rng, serial));
    document.insert("serial", i64::from(serial));
    document
}

#[test]
fn every_value_is_rebuilt_from_its_row_and_every_schema_is_fully_compatible_with_all_before_it() -> Result<()>
{
    let settings = format!("json = 'canonical'\n[[rule]]\ncollection = 'DB'\nflatten = ['{FLATTENED}']");
    let stream = rows()?.in_avro().with_settings(&settings)?;
    let (rng, mut written) = (&mut StdRng::seed_from_u64(seed()?), Vec::new());
    let mut run = stream.optail.start(&[])?;
    for round in 0..ROUNDS {
        let serials = round * DOCUMENTS_A_ROUND..(round + 1) * DOCUMENTS_A_ROUND;
        let documents = Vec::from_iter(serials.map(|serial| random_document(rng, round, serial)));
        insert(&stream, documents.clone())?;
        written.extend(documents);
        run.wait_until("the rows", |_| {
            Ok(read_binary_topic(&BROKER, &stream.topic())?.len() == written.len())
        })?;
    }

    let (mut decoder, mut keys, mut in_columns) = (Decoder::default(), std::collections::HashSet::new(), 0);
    for record in read_binary_topic(&BROKER, &stream.topic())? {
        let value = record.value.context("it is a tombstone")?;
        let Avro::Record(fields) = decoder.decode(&value)? else { panic!("it is no record") };
        let schema = &decoder.0[&u32::from_be_bytes(value[1..5].try_into()?)].1;
        let (rebuilt, count) = rebuild(&fields, schema)?;
        let mut original = written[usize::try_from(rebuilt.get_i64("serial")?)?].clone();
        original.remove("_id");
        assert!(has_same_values(&original, &rebuilt), "  stored: {original}\n rebuilt: {rebuilt}");
        assert!(keys.insert(decoder.json(&record.key)?.to_string()), "two documents share a key");
        in_columns += count;
    }
    assert!(in_columns > 2 * written.len(), "only {in_columns} values were in columns");

    // The registry has taken each schema under FULL_TRANSITIVE, and does refuse one that breaks it.
    let subject = format!("{}-value", stream.topic());
    let versions = REGISTRY.get(&format!("subjects/{subject}/versions"))?;
    assert!(versions.as_array().map(Vec::len) >= Some(ROUNDS as usize), "{versions}");
    let latest = REGISTRY.get(&format!("subjects/{subject}/versions/latest"))?;
    let changed = latest["schema"]
        .as_str()
        .context("no schema")?
        .replace(r#""serial","type":["null","long"]"#, r#""serial","type":["null","string"]"#);
    assert_eq!(REGISTRY.register(&subject, &changed)?, 409);
    assert_eq!(REGISTRY.get(&format!("subjects/{}-key/versions", stream.topic()))?, json!([1]));
    run.stop()?.never_reported("schema-rejected")?;
    // `verify` has a decoder of its own.
    let _run = stream.optail.start(&[])?;
    stream.optail.verify(&[])?.exits_with(0).map(drop)
}

/// The document less its `_id`, and how many of its values were in columns. A JSON or decimal column gives its text, under
/// [`JSON_COLUMN`] or [`DECIMAL_COLUMN`].
fn rebuild(fields: &[(String, Avro)], schema: &Value) -> Result<(Document, usize)> {
    let [_id, columns @ .., (_, rest), _version, _deleted] = fields else { anyhow::bail!("it is no row") };
    let (mut document, mut count) = (Document::new(), 0);
    if let Avro::Union(1, rest) = rest
        && let Avro::String(rest) = &**rest
    {
        document = serde_json::from_str::<serde_json::Map<_, _>>(rest)?.try_into()?;
    }
    for ((name, value), field) in columns.iter().zip(&schema["fields"].as_array().context("no fields")?[1..])
    {
        let Avro::Union(1, value) = value else { continue };
        let kind = &field["type"][1];
        let value = match (**value).clone() {
            Avro::String(text) if kind["connect.name"] == "io.debezium.data.Json" => {
                doc! { JSON_COLUMN: text }.into()
            }
            Avro::String(text) => text.into(),
            Avro::Boolean(truth) => truth.into(),
            Avro::Long(number) => number.into(),
            Avro::Double(number) => number.into(),
            Avro::TimestampMillis(millis) => DateTime::from_millis(millis).into(),
            Avro::Uuid(uuid) => {
                Binary { subtype: BinarySubtype::Uuid, bytes: uuid.as_bytes().to_vec() }.into()
            }
            Avro::Bytes(bytes) => Binary { subtype: BinarySubtype::Generic, bytes }.into(),
            Avro::Decimal(number) => {
                let bytes = Vec::<u8>::try_from(&number)?;
                let digits = bytes[1..]
                    .iter()
                    .fold(i128::from(bytes[0].cast_signed()), |all, &it| all << 8 | i128::from(it));
                doc! { DECIMAL_COLUMN: format!("{digits}E-{}", kind["scale"]) }.into()
            }
            other => anyhow::bail!("no column has {other:?}"),
        };
        let (parent, name) = match name.strip_prefix(&format!("{FLATTENED}_")) {
            Some(name) => (
                document.entry(FLATTENED).or_insert(doc! {}.into()).as_document_mut().context("no parent")?,
                name,
            ),
            None => (&mut document, name.as_str()),
        };
        ensure!(parent.insert::<_, Bson>(name, value).is_none(), "{name} is both in a column and in _rest");
        count += 1;
    }
    Ok((document, count))
}

const JSON_COLUMN: &str = "json column";
const DECIMAL_COLUMN: &str = "decimal column";

/// A null is the same as no value, and so is a flattened document of nulls.
fn has_same_values(stored: &Document, rebuilt: &Document) -> bool {
    let is_kept = |(name, value): (&String, &Bson)| match (value, rebuilt.get(name)) {
        (Bson::Null, None) => true,
        (Bson::Document(inner), found) if name == FLATTENED => {
            has_same_values(inner, found.and_then(Bson::as_document).unwrap_or(&doc! {}))
        }
        (_, found) => found.is_some_and(|found| is_same(value, found)),
    };
    stored.iter().all(is_kept) && rebuilt.keys().all(|name| stored.contains_key(name))
}

fn is_same(stored: &Bson, rebuilt: &Bson) -> bool {
    let column = |name| rebuilt.as_document()?.get_str(name).ok();
    match (column(JSON_COLUMN), column(DECIMAL_COLUMN), rebuilt) {
        (Some(text), ..) => serde_json::from_str::<Value>(text).is_ok_and(|json| json == plain(stored)),
        (_, Some(digits), _) => number_in(stored) == Some(significant(digits)),
        _ if stored.clone().into_canonical_extjson() == rebuilt.clone().into_canonical_extjson() => true,
        (.., Bson::String(text)) => {
            matches!(stored, Bson::ObjectId(_) | Bson::Binary(_)) && plain(stored) == **text
        }
        _ => number_in(stored).is_some() && number_in(stored) == number_in(rebuilt),
    }
}

fn number_in(value: &Bson) -> Option<(String, i32)> {
    Some(significant(&match value {
        Bson::Int32(number) => number.to_string(),
        Bson::Int64(number) => number.to_string(),
        Bson::Double(number) if number.is_finite() => format!("{number:E}"),
        Bson::Decimal128(number) if !number.to_string().contains(['N', 'I']) => number.to_string(),
        _ => return None,
    }))
}

/// The digits without zeros at either end, and the exponent of the last.
fn significant(number: &str) -> (String, i32) {
    let (digits, exponent) = number.split_once('E').unwrap_or((number, "0"));
    let (fraction, all) =
        (digits.split_once('.').map_or(0, |(_, it)| it.len()), digits.replace(['.', '-'], ""));
    let exponent = exponent.parse::<i32>().expect("it is a number") - fraction as i32;
    match all.trim_matches('0') {
        "" => (String::new(), 0),
        kept => {
            let zeros = all.len() - all.trim_end_matches('0').len();
            (format!("{}{kept}", if digits.starts_with('-') { "-" } else { "" }), exponent + zeros as i32)
        }
    }
}

/// What docs/rows.md says that a JSON column holds.
fn plain(value: &Bson) -> Value {
    match value {
        Bson::Document(fields) => fields.iter().map(|(name, value)| (name.clone(), plain(value))).collect(),
        Bson::Array(elements) => elements.iter().map(plain).collect(),
        Bson::ObjectId(id) => id.to_hex().into(),
        Bson::DateTime(date) => iso_date(date.timestamp_millis()).into(),
        Bson::Decimal128(number) if number_in(value).is_some() => number.to_string().into(),
        Bson::Binary(Binary { subtype: BinarySubtype::Generic, bytes }) => {
            BASE64_STANDARD.encode(bytes).into()
        }
        Bson::Binary(binary @ Binary { subtype: BinarySubtype::Uuid, .. }) => {
            binary.to_uuid().expect("it has 16 bytes").to_string().into()
        }
        Bson::Double(number) if number.is_finite() => (*number).into(),
        Bson::Decimal128(_) => value.clone().into_canonical_extjson(),
        _ => value.clone().into_relaxed_extjson(),
    }
}

/// It counts years and months one by one, from the start of the date's cycle of 400 years.
fn iso_date(millis: i64) -> String {
    let (days, time) = (millis.div_euclid(86_400_000), millis.rem_euclid(86_400_000));
    let (mut year, mut month, mut day) = (1970 + 400 * days.div_euclid(146_097), 1, days.rem_euclid(146_097));
    loop {
        let is_leap = year % 4 == 0 && (year % 100 != 0 || year % 400 == 0);
        let length = [31, 28 + i64::from(is_leap), 31, 30, 31, 30, 31, 31, 30, 31, 30, 31][month - 1];
        if day < length {
            break;
        }
        (year, month, day) = (year + i64::from(month == 12), month % 12 + 1, day - length);
    }
    let year = if (0..10_000).contains(&year) { format!("{year:04}") } else { format!("{year:+07}") };
    let (hour, minute, second) = (time / 3_600_000, time / 60_000 % 60, time / 1000 % 60);
    format!("{year}-{month:02}-{:02}T{hour:02}:{minute:02}:{second:02}.{:03}Z", day + 1, time % 1000)
}
