//! Random BSON.

use bson::oid::ObjectId;
use bson::spec::BinarySubtype;
use bson::{
    Binary, Bson, DateTime, Document, JavaScriptCodeWithScope, Regex, Timestamp, bson, doc, raw::cstr,
};
use rand::Rng;
use rand::seq::IndexedRandom;

const TEXTS: [&str; 7] = [
    "",
    "plain",
    "quote \" backslash \\ slash /",
    "line\nbreak\ttab\u{1}\u{7f}",
    "nul\0inside",
    "żółć 日本語 🦀",
    "\u{2028}",
];
const NAMES: [&str; 9] = ["a", "b", "name", "with space", "ключ", "\"q\"", "0", "12", "u"];
const DOUBLES: [f64; 8] = [0.0, -0.0, 1.0, 1e300, 5e-324, f64::NAN, f64::INFINITY, f64::NEG_INFINITY];
const DECIMALS: [&str; 5] = ["19.90", "1E+6000", "-0", "NaN", "1234567890123456789012345678901234"];

fn pick<T: Copy>(rng: &mut impl Rng, options: &[T]) -> T {
    *options.choose(rng).expect("there are options")
}

/// Unique for each `serial`, and of any type.
pub fn id(rng: &mut impl Rng, serial: i32) -> Bson {
    match rng.random_range(0..6) {
        0 => serial.into(),
        1 => (i64::from(serial) << 33).into(),
        2 => (f64::from(serial) + 0.5).into(),
        3 => format!("{}{serial}", pick(rng, &TEXTS)).into(),
        4 => bson!({ "region": pick(rng, &TEXTS), "n": serial }),
        _ => ObjectId::from_bytes(rng.random()).into(),
    }
}

pub fn document(rng: &mut impl Rng, depth: u32) -> Document {
    (0..rng.random_range(0..6)).map(|_| (pick(rng, &NAMES).to_owned(), value(rng, depth))).collect()
}

pub fn value(rng: &mut impl Rng, depth: u32) -> Bson {
    match rng.random_range(0..if depth == 0 { 17 } else { 23 }) {
        0 => Bson::Null,
        1 => rng.random::<bool>().into(),
        2 => rng.random::<i32>().into(),
        3 => rng.random::<i64>().into(),
        4 => (rng.random::<f64>() * 1e6).into(),
        5 => pick(rng, &DOUBLES).into(),
        6 => Bson::Decimal128(pick(rng, &DECIMALS).parse().expect("they are decimals")),
        7 => pick(rng, &TEXTS).into(),
        8 => ObjectId::from_bytes(rng.random()).into(),
        9 => DateTime::from_millis(rng.random::<i64>() >> rng.random_range(0..40)).into(),
        10 => Timestamp { time: rng.random(), increment: rng.random() }.into(),
        11 => {
            let subtype =
                pick(rng, &[BinarySubtype::Generic, BinarySubtype::Uuid, BinarySubtype::UserDefined(0x80)]);
            Binary { subtype, bytes: rng.random::<[u8; 16]>().to_vec() }.into()
        }
        12 => Regex { pattern: cstr!("^a\\.\"b").into(), options: cstr!("im").into() }.into(),
        13 => Bson::JavaScriptCode("f(\"x\")".to_owned()),
        14 => JavaScriptCodeWithScope { code: "x".to_owned(), scope: doc! { "x": 1 } }.into(),
        15 => Bson::Symbol("symbol".to_owned()),
        16 => {
            if rng.random() {
                Bson::MinKey
            } else {
                Bson::MaxKey
            }
        }
        17..20 => document(rng, depth - 1).into(),
        _ => Bson::Array((0..rng.random_range(0..4)).map(|_| value(rng, depth - 1)).collect()),
    }
}

/// A shop's order, of 510 bytes.
pub fn order(rng: &mut impl Rng, id: i64) -> Document {
    let mut item = || {
        let sku = format!("SKU-{:06}", rng.random_range(0..1_000_000));
        bson!({ "sku": sku, "quantity": rng.random_range(1..9), "price": f64::from(rng.random_range(99..99_999)) / 100.0 })
    };
    let items = [item(), item(), item()];
    doc! {
        "_id": id,
        "customer": ObjectId::from_bytes(rng.random()),
        "email": format!("customer{:06}@example.com", rng.random_range(0..1_000_000)),
        "status": "pending",
        "placedAt": DateTime::from_millis(1_700_000_000_000 + id * 37),
        "items": items.to_vec(),
        "address": {
            "street": format!("{} Harbour Road", rng.random_range(100..999)),
            "city": "Wellington",
            "postcode": rng.random_range(1000..9999).to_string(),
            "country": "NZ",
        },
        "total": f64::from(rng.random_range(99..999_999)) / 100.0,
        "gift": rng.random::<bool>(),
        "note": "Leave it with a neighbour if nobody is at home, and send a message when you do.",
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_order_has_the_size_that_the_benchmark_states() {
        assert_eq!(super::order(&mut rand::rng(), 7).to_vec().unwrap().len(), 510);
    }
}
