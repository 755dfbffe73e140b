use bson::{Document, doc};
use bytes::Bytes;
use proptest::prelude::*;

use super::*;
use crate::event::Timestamp;
use crate::oplog::Decoder;
use crate::order::Effect;
use crate::raw;
use crate::testing::{bytes, damaged, seeded};

/// The time 1700000000:2, the version 2, the type 128, the index 300, a flag, and a collection's UUID.
const TOKEN: &str = "826553F100000000022B042C01002C02586E5A1004000102030405060708090A0B0C0D0E0F46";

fn with_token<T>(text: &str, read: impl FnOnce(Option<ResumeToken<'_>>) -> T) -> T {
    read(ResumeToken::parse(raw::Document::new(&bytes(&doc! { "_data": text })).unwrap()))
}

#[test]
fn a_token_gives_the_time_the_index_and_the_collection() {
    let fields = |token: Option<ResumeToken<'_>>| {
        token.map(|it| (it.time, it.names_event, it.index, it.collection_uuid().map(u128::from_be_bytes)))
    };
    let (time, uuid) = (Timestamp::new(1_700_000_000, 2), 0x0001_0203_0405_0607_0809_0a0b_0c0d_0e0f);
    assert_eq!(with_token(TOKEN, fields), Some((time, true, 300, Some(uuid))));
    assert_eq!(with_token("826553F100000000022B0429296E04", fields), Some((time, false, 0, None)));
    for foreign in ["", "0165f1a2b30000000801", "826553F1", "826553F10000000002ZZ"] {
        assert_eq!(with_token(foreign, fields), None, "{foreign}");
    }
}

#[test]
fn fragments_are_joined_only_in_order() {
    let fragment = |number: i32, fields: Document| {
        let mut fragment = doc! { "_id": number, "splitEvent": { "fragment": number, "of": 2 } };
        fragment.extend(fields);
        bytes(&fragment)
    };
    let [first, second] = [fragment(1, doc! { "a": 1 }), fragment(2, doc! { "b": 2 })];
    let [first, second] = [&first, &second].map(|it| raw::Document::new(it).unwrap());
    let mut fragments = Fragments::default();
    for _ in 0..2 {
        assert!(Fragments::is_fragment(first) && fragments.push(first).unwrap().is_none());
        let joined = fragments.push(second).unwrap().unwrap();
        assert_eq!(joined.view().bytes(), bytes(&doc! { "_id": 1, "a": 1, "b": 2 }));
    }
    assert!(fragments.push(second).is_err());
}

#[test]
fn a_tenants_prefix_is_removed_and_a_users_own_is_not() {
    let mended = |db: &str| {
        let event = bytes(&doc! { "ns": { "db": db, "coll": "a" }, "to": { "db": db, "coll": "b" }, "n": 1 });
        let mended = without_tenant_prefix(raw::Document::new(&event).unwrap(), "shop");
        mended.map(|it| Document::from_reader(it.view().bytes()).unwrap())
    };
    let plain = doc! { "ns": { "coll": "a", "db": "shop" }, "to": { "coll": "b", "db": "shop" }, "n": 1 };
    assert_eq!(mended("6553f1000123456789abcdef_shop"), Some(plain));
    assert_eq!(["shop", "2024_shop", "6553f1000123456789abcdef_other"].map(mended), [None, None, None]);
}

/// `i2` inserts the document with the shard key 2, `u2` updates it there, and `d2` deletes it.
fn published_order(in_stream: &str) -> String {
    let write = |(index, name): (u32, &str)| {
        let (effect, key) = name.split_at(1);
        let effect = match effect {
            "i" => Effect::Insert,
            "d" => Effect::Delete,
            _ => Effect::Change,
        };
        let key = key.parse().unwrap();
        TransactionWrite { document: 1, time: Timestamp::new(1, index), index, effect, key, key_after: key }
    };
    let (names, mut writes) = (|| (0..).zip(in_stream.split(' ')), TransactionWrites::default());
    names().for_each(|it| writes.push(write(it), it.1.as_bytes()));
    let published = names().flat_map(|it| match writes.fate(write(it)) {
        Fate::After(hoisted) => [hoisted, vec![Bytes::copy_from_slice(it.1.as_bytes())]].concat(),
        Fate::Hoisted => Vec::new(),
    });
    Vec::from_iter(published.map(|name| String::from_utf8(name.into()).unwrap())).join(" ")
}

#[test]
fn a_moved_document_leaves_each_shard_before_it_enters_the_next() {
    for (in_stream, expected) in [
        ("d1 i2", "d1 i2"),
        ("i2 d1", "d1 i2"),
        ("i2 u2 u1 d1", "u1 d1 i2 u2"),
        ("i3 i2 d2 d1", "d1 i2 d2 i3"),
        ("i1 d1", "i1 d1"),
        ("d1 i1 i2 d2", "d1 i2 d2 i1"),
    ] {
        assert_eq!(published_order(in_stream), expected, "of {in_stream}");
    }
}

fn events() -> Vec<Vec<u8>> {
    let described = doc! {
        "updatedFields": { "a.0.b": 1 }, "removedFields": ["c"], "truncatedArrays": [{ "field": "a", "newSize": 1 }],
        "disambiguatedPaths": { "a.0.b": ["a", 0, "b"] },
    };
    let bodies = [
        doc! { "operationType": "update", "documentKey": { "k": 1, "_id": 1 }, "updateDescription": described },
        doc! { "operationType": "replace", "documentKey": { "k": 1, "_id": 1 }, "fullDocument": { "k": 2 } },
        doc! { "operationType": "rename", "to": { "db": "a", "coll": "c" }, "operationDescription": {} },
    ];
    let event = |body| {
        let mut event = doc! { "_id": { "_data": TOKEN }, "ns": { "db": "a", "coll": "b" }, "lsid": {}, "txnNumber": 1_i64 };
        event.extend(body);
        bytes(&event)
    };
    bodies.map(event).into()
}

fn is_understood(event: &[u8]) -> bool {
    ServerEvent::parse(event).is_ok_and(|event| {
        TransactionWrite::of(&event, Timestamp::ZERO, 0);
        let change = event.decode(&Decoder { ddl: true, ..Decoder::default() }, true);
        event.token().and_then(ResumeToken::collection_uuid).is_some() && matches!(change, Ok(Some(_)))
    })
}

#[test]
fn the_samples_are_understood_while_they_are_whole() {
    assert!(events().iter().all(|event| is_understood(event)));
}

proptest! {
    #![proptest_config(seeded(5000))]

    #[test]
    fn a_damaged_event_is_decoded_or_refused_without_a_panic(event in damaged(events())) {
        is_understood(&event);
    }
}
