//! The orders of records and reads that real servers give too rarely for a test to wait for.

use bson::{Bson, Document, RawDocumentBuf, doc};
use clap::{Args, Command, FromArgMatches};
use serde_json::{Value, json};

use super::Finding::{self, *};
use super::codec::Effect;
use super::compare::compare;
use super::content::{Content, MAX_JSON_DEPTH};
use super::spill::{DocumentRead, Entry, Spill, TopicRecord};
use super::target::Target;
use crate::config::{Flags, Settings};
use crate::event::{Change, Commit, DocumentKey, Event, EventId, Images, NO_SHARD, Namespace, Timestamp};
use crate::format::{JsonMode, ValueSchema};
use crate::route::{KeyHash, Partitioning, Rule};
use crate::{oplog, raw};

/// The scan begins, and reads the document, at this second.
const READ_AT: u32 = 10;

fn at(second: u32) -> Timestamp {
    Timestamp::new(second, 1)
}

fn target(flags: &str) -> Target {
    partitioned_target(flags, Partitioning::ByKey)
}

fn partitioned_target(flags: &str, partitioning: Partitioning) -> Target {
    let matches = Flags::augment_args(Command::new("optail"))
        .get_matches_from(format!("optail --kafka broker {flags}").split_whitespace());
    let rule = Rule {
        filter: None,
        has_simple_collation: false,
        renames: Vec::new(),
        outbox: None,
        collections: "db".parse().unwrap(),
        partitioning: Some(partitioning),
        topic: None,
        operations: None,
        keep: None,
        drop: Vec::new(),
        hash: Vec::new(),
        tombstones: None,
        value: None,
        columns: None,
        flatten: None,
    };
    let settings = Settings::new(Flags { rules: vec![rule], ..Flags::from_arg_matches(&matches).unwrap() });
    let mut target = Target::new(&settings.unwrap(), 0, "db.items".to_owned(), false);
    (target.scanned.began, target.history.is_complete) = (at(READ_AT), true);
    target.history.retention.partitions = 2;
    target
}

fn with_raw<T>(document: &Document, work: impl FnOnce(raw::Document<'_>) -> T) -> T {
    work(raw::Document::new(RawDocumentBuf::try_from(document).unwrap().as_bytes()).unwrap())
}

fn digest(target: &Target, document: &Document) -> u128 {
    with_raw(document, |raw| {
        let redacted = target.route.plan.shaped(raw).unwrap();
        let redacted = redacted.as_ref().map_or(raw, raw::DocumentBuf::view);
        target.codec.published(DocumentKey::Fields(raw), redacted).unwrap().digest()
    })
}

fn topic_record((second, value): &(u32, Value), partition: i32, offset: i64) -> TopicRecord {
    let (id, value) = (EventId::of_change(at(*second), NO_SHARD, 0), value.to_string().into_bytes());
    TopicRecord {
        fold_group: 0,
        id,
        is_old_partition_tombstone: false,
        partition,
        offset,
        is_unnamed: false,
        other_key: Vec::new(),
        value,
    }
}

/// `records` are in the order of one partition, each with the second of its change.
fn find(target: &Target, stored: Option<Document>, records: &[(u32, Value)]) -> Option<Finding> {
    find_in(target, stored, records.iter().zip(0..).map(|(record, offset)| topic_record(record, 0, offset)))
}

fn find_in(
    target: &Target,
    stored: Option<Document>,
    topic_records: impl IntoIterator<Item = TopicRecord>,
) -> Option<Finding> {
    let mut spill = Spill::within(0).unwrap();
    let read = stored.map(|it| {
        Entry::DocumentRead(
            DocumentRead { time: at(READ_AT), digest: digest(target, &it), placed_by: Some(KeyHash(0)) },
            Vec::new(),
        )
    });
    for entry in topic_records.into_iter().map(Entry::TopicRecord).chain(read) {
        spill.add(0, b"key", &entry).unwrap();
    }
    let tally = compare(std::slice::from_ref(target), spill.sorted().unwrap(), |_| Ok(())).unwrap();
    [Matching, Missing, Extra, Differing, Unverifiable].into_iter().find(|&it| tally.count(it) == 1)
}

fn insert(second: u32, a: i32) -> (u32, Value) {
    (second, json!({ "operationType": "insert", "fullDocument": { "a": a } }))
}

fn set(second: u32, fields: Value) -> (u32, Value) {
    let description = json!({ "updatedFields": fields, "removedFields": [] });
    (second, json!({ "operationType": "update", "updateDescription": description }))
}

fn delete(second: u32) -> (u32, Value) {
    (second, json!({ "operationType": "delete" }))
}

#[test]
fn a_key_is_folded_to_the_time_of_its_read_and_no_further() {
    let records = [insert(1, 1), set(READ_AT, json!({ "a": 2 })), set(11, json!({ "a": 3 })), delete(12)];
    let found = [1, 2, 3].map(|a| find(&target(""), Some(doc! { "a": a }), &records));
    assert_eq!(found, [Some(Differing), Some(Matching), Some(Differing)]);
}

#[test]
fn a_key_that_the_scan_did_not_meet_is_extra_only_if_nothing_happened_to_it_since() {
    let unmet = |records: &[_]| find(&target(""), None, records);
    assert_eq!(unmet(&[insert(1, 1)]), Some(Extra));
    assert_eq!(unmet(&[insert(1, 1), delete(11)]), None);
    assert_eq!(unmet(&[insert(11, 1)]), None);
    assert_eq!(unmet(&[insert(1, 1), delete(11), insert(12, 1)]), None);
    assert_eq!(unmet(&[insert(1, 1), set(11, json!({ "shardKey": 2 }))]), Some(Unverifiable));
}

#[test]
fn repeats_do_no_harm_but_a_change_that_overtook_another_does() {
    let (first, second, third) = (insert(1, 1), set(2, json!({ "a": 2 })), set(3, json!({ "b": 3 })));
    let found = |records: &[&(u32, Value)]| {
        find(&target(""), Some(doc! { "b": 3, "a": 2 }), &Vec::from_iter(records.iter().copied().cloned()))
    };
    assert_eq!(found(&[&first, &second, &third, &first, &second]), Some(Matching));
    assert_eq!(found(&[&third, &first, &second, &third]), Some(Matching));
    assert_eq!(found(&[&first, &third, &second]), Some(Differing));
    assert_eq!(found(&[&second, &third]), Some(Missing));
}

#[test]
fn a_record_that_a_later_one_may_have_displaced_or_shown_early_is_no_mismatch() {
    let mut compacted = target("--full-document exact");
    assert_eq!(find(&compacted, Some(doc! { "a": 1 }), &[insert(11, 2)]), Some(Missing));
    compacted.history.retention.may_be_compacted = true;
    assert_eq!(find(&compacted, Some(doc! { "a": 1 }), &[insert(11, 2)]), Some(Unverifiable));
    assert_eq!(find(&compacted, Some(doc! { "a": 1 }), &[]), Some(Missing));

    let looked_up = target("--full-document lookup");
    assert_eq!(find(&looked_up, Some(doc! { "a": 1 }), &[insert(9, 2), insert(11, 2)]), Some(Unverifiable));
    assert_eq!(find(&looked_up, Some(doc! { "a": 1 }), &[insert(9, 2)]), Some(Differing));
}

#[test]
fn a_read_on_a_cluster_may_show_a_transaction_before_its_events() {
    let on_cluster = Target { is_in_cluster: true, ..target("") };
    let records = [insert(1, 1), delete(11), insert(12, 2)];
    assert_eq!(find(&on_cluster, Some(doc! { "a": 2 }), &records), Some(Matching));
    assert_eq!(find(&on_cluster, Some(doc! { "a": 3 }), &records), Some(Differing));
}

#[test]
fn a_broadcast_must_be_in_every_partition() {
    let target = partitioned_target("", Partitioning::Everywhere);
    let found = |partitions| {
        let topic_records = (0..partitions)
            .map(|fold_group| TopicRecord { fold_group, ..topic_record(&insert(1, 1), fold_group, 0) });
        find_in(&target, Some(doc! { "a": 1 }), topic_records)
    };
    assert_eq!([1, 2].map(found), [Some(Missing), Some(Matching)]);
}

#[test]
fn a_document_is_extra_in_a_partition_that_it_left_without_a_tombstone() {
    let target = partitioned_target("--tombstones", Partitioning::ByField("a".parse().unwrap()));
    let change = set(2, json!({ "a": 2 }));
    let tombstone =
        TopicRecord { is_old_partition_tombstone: true, value: Vec::new(), ..topic_record(&change, 1, 2) };
    let records = [
        topic_record(&insert(1, 1), 1, 0),
        topic_record(&change, 1, 1),
        topic_record(&change, 0, 0),
        tombstone,
    ];
    let found = |count: usize| find_in(&target, Some(doc! { "a": 2 }), records[..count].to_vec());
    assert_eq!([3, 4].map(found), [Some(Extra), Some(Matching)]);
}

#[test]
fn a_key_is_extra_where_it_no_longer_belongs_until_a_sweep_deletes_it_there() {
    let (target, stored) = (target(""), || Some(doc! { "a": 2 }));
    let swept = TopicRecord { id: EventId::of_sweep(at(3), 1, 0), ..topic_record(&delete(3), 1, 1) };
    let records = [topic_record(&insert(1, 2), 1, 0), topic_record(&insert(2, 2), 0, 0), swept];
    let found = |count: usize| find_in(&target, stored(), records[..count].to_vec());
    assert_eq!([1, 2, 3].map(found), [Some(Extra), Some(Extra), Some(Matching)]);

    let deleted_elsewhere = [topic_record(&insert(1, 2), 1, 0), topic_record(&delete(2), 0, 0)];
    assert_eq!(find_in(&target, None, deleted_elsewhere), Some(Extra));
}

#[test]
fn values_differ_just_where_their_json_does() {
    let is_same = |flags, a: Bson, b: Bson| {
        digest(&target(flags), &doc! { "v": a }) == digest(&target(flags), &doc! { "v": b })
    };
    assert!(is_same("", 1.into(), 1_i64.into()) && !is_same("--json canonical", 1.into(), 1_i64.into()));
    assert!(is_same("", f64::NAN.into(), f64::NAN.into()) && !is_same("", 1.into(), 1.0.into()));
    assert!(!is_same("", vec![1, 2].into(), vec![2, 1].into()));
}

#[test]
fn debeziums_update_gives_the_values_that_its_document_has() {
    let target = target("--format debezium");
    let values = doc! {
        "long": 5_i64,
        "dates": [bson::DateTime::from_millis(1_700_000_000_120), bson::DateTime::from_millis(-1)],
        "binary": bson::Uuid::from_bytes([7; 16]),
        "regex": bson::Regex { pattern: "a".try_into().unwrap(), options: "i".try_into().unwrap() },
    };
    let mut record = Vec::new();
    with_raw(&doc! { "$v": 2, "diff": { "i": &values } }, |logged| {
        let description = oplog::describe(logged).unwrap();
        let event = Event {
            id: EventId::of_change(at(1), NO_SHARD, 0),
            commit: Commit { ts: at(1), wall_millis: None, transaction: None },
            namespace: Namespace::parse(b"db.items"),
            change: Change::Update {
                key: DocumentKey::Fields(logged),
                description,
                form: crate::event::UpdateForm::Logged(logged),
            },
        };
        let (value, schema) = (&target.route.value, &ValueSchema::None);
        value.write(&mut record, (&event, Images::default(), None), schema, JsonMode::Relaxed, 0).unwrap();
    });
    let Effect::Update(update) = target.codec.effect(&record) else { panic!("it is no update") };
    assert_eq!(Content(doc! {}).updated(&update).unwrap().digest(), digest(&target, &values));
}

#[test]
fn a_record_is_read_as_deep_as_optail_writes_but_not_without_end() {
    let digest_at = |depth| {
        let nested = r#"{"a":"#.repeat(depth) + "1" + &"}".repeat(depth);
        match target("--value document --full-document lookup").codec.effect(nested.as_bytes()) {
            Effect::Put(content) => Some(content.digest()),
            _ => None,
        }
    };
    let are_read = move || [MAX_JSON_DEPTH, 100_000].map(|depth| digest_at(depth).is_some());
    let thread = std::thread::Builder::new().stack_size(crate::raw::STACK_BYTES).spawn(are_read);
    assert_eq!(thread.unwrap().join().unwrap(), [true, false]);
}

#[test]
fn more_than_fits_in_memory_comes_back_whole_and_in_order() {
    let topic_record = |number: u32| {
        let (id, value) = (EventId::of_snapshot(at(number), 1, 2), vec![number as u8; 100_000]);
        Entry::TopicRecord(TopicRecord {
            fold_group: 0,
            id,
            is_old_partition_tombstone: true,
            partition: 3,
            offset: 4,
            is_unnamed: true,
            other_key: vec![5],
            value,
        })
    };
    // The sorter's least memory is 10 MiB.
    let mut spill = Spill::within(0).unwrap();
    (0..300).for_each(|number| spill.add(0, b"key", &topic_record(number * 7 % 300)).unwrap());
    let mut sorted = spill.sorted().unwrap();
    assert!((0..300).all(|number| sorted.next_if(|_| true).unwrap() == Some(topic_record(number))));
    assert!(sorted.peek().is_none());
}
