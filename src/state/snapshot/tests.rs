use std::collections::BTreeSet;

use bson::{Bson, doc};
use proptest::prelude::*;

use super::reread::RereadIds;
use super::*;
use crate::event::{Change, Filter, Timestamp};
use crate::raw::Document;
use crate::testing::{bytes, filter, seeded};

fn id(value: impl Into<Bson>) -> Id {
    Id::of(Document::new(&bytes(&doc! { "_id": value.into() })).unwrap()).unwrap()
}

fn ends(scan: Scan) -> Vec<Option<Id>> {
    let Scan::Ranges { ranges, .. } = scan else { panic!("{scan:?}") };
    assert!(ranges[0].from.is_none() && ranges.windows(2).all(|pair| pair[0].to == pair[1].from));
    ranges.into_iter().map(|range| range.to).collect()
}

fn pending<'a>(snapshots: &Snapshots, names: &[&'a str]) -> Vec<&'a str> {
    names.iter().copied().filter(|name| snapshots.jobs.iter().any(|job| job.wants(name))).collect()
}

#[test]
fn ranges_end_at_quantiles_however_skewed_the_ids_are() {
    let ids = [1, 2, 3, 4, 5, 6, 1000, 1_000_000].map(id).to_vec();
    assert_eq!(
        ends(Scan::by_ranges(ids, 4, true)),
        [Some(id(2)), Some(id(4)), Some(id(6)), Some(id(1_000_000)), None]
    );
    assert_eq!(ends(Scan::by_ranges(vec![id(7), id(7)], 4, true)), [Some(id(7)), None]);
    assert_eq!(ends(Scan::by_ranges(vec![id(Bson::MinKey)], 4, true)), [None]);
}

#[test]
fn ids_are_scattered_only_if_most_neighbours_lie_far_apart() {
    assert!(is_scattered(&[5, 90_000, 40_000, 700_000]));
    assert!(!is_scattered(&[1, 2, 90_000, 90_001, 3, 4]) && !is_scattered(&[]));
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn a_natural_scan_gives_each_surviving_record_once_whatever_is_deleted(
        deletions in prop::collection::vec((1..200i64, 0..60i64), 0..40),
        page in 1..9usize,
    ) {
        let mut records: BTreeSet<i64> = (1..200).collect();
        let (mut scan, mut read) = (Scan::Natural(Natural::new(String::new(), 199)), Vec::new());
        let mut deletions = deletions.into_iter();
        while let Some(Step::Natural(natural)) = scan.steps().pop() {
            let next: Vec<_> = records.range(natural.resume_after().unwrap_or(0) + 1..).take(page).copied().collect();
            let further = match natural.resume_after() {
                Some(resume_after) if !records.contains(&resume_after) => natural.without_resume_record(),
                _ if natural.is_seeking() => natural.after_seek(&next),
                _ => {
                    read.extend(&next);
                    natural.after_read(next.last().copied())
                }
            };
            prop_assert!(scan.advance(&Advance::Natural(further)));
            if let Some((through, count)) = deletions.next() {
                let through = if through % 2 == 0 { read.last().copied().unwrap_or(0) } else { through };
                records.retain(|record| !(through - count / 4..=through).contains(record));
            }
        }
        prop_assert!(read.is_sorted_by(|a, b| a < b), "{read:?}");
        prop_assert!(records.is_subset(&read.into_iter().collect()));
    }
}

#[test]
fn only_a_stream_that_began_with_a_snapshot_snapshots_what_its_filter_gains() {
    let names = ["a.x", "b.x"];
    let mut plain = Snapshots::default();
    plain.watch(&filter(&["a", "b"], &[]));
    assert!(plain.is_unused());

    let mut snapshots = Snapshots::of_everything();
    for (include, expected) in [(&["a"][..], &names[..]), (&["a"], &[]), (&["a", "b"], &["b.x"])] {
        snapshots.watch(&filter(include, &[]));
        assert_eq!(pending(&snapshots, &names), expected);
        snapshots.close_job();
    }
}

#[test]
fn a_requested_snapshot_follows_a_rename_and_ends_with_a_drop() {
    let names = ["a.1", "a.2", "b.1", "b.2"];
    let mut snapshots = Snapshots::default();
    snapshots.add(CollectionSelector::Matching(vec!["a".parse().unwrap()]));
    let first = snapshots.begin("a.1".to_owned()).number;
    snapshots.note_rename("a.1", "b.1", Timestamp::ZERO);
    snapshots.note_rename("a.2", "b.2", Timestamp::ZERO);
    assert_eq!((snapshots.snapshot(first), pending(&snapshots, &names)), (None, vec!["a.2", "b.1", "b.2"]));

    let second = snapshots.begin("a.2".to_owned()).number;
    snapshots.plan(second, Scan::by_ranges(vec![id(1)], 1, true), 1);
    snapshots.note_drop("a.2");
    assert!(!snapshots.advance(second, &Advance::Range { to: None, last: None }, 1));
}

#[test]
fn each_rename_to_a_name_replaces_its_job_so_that_it_is_listed_again() {
    let mut snapshots = Snapshots::of_everything();
    let numbers = [(); 2].map(|()| {
        snapshots.note_rename("a.tmp", "a.x", Timestamp::ZERO);
        Vec::from_iter(snapshots.jobs.iter().map(|job| job.number))
    });
    assert_eq!(numbers, [[1], [2]]);
}

#[test]
fn the_stored_form_stays_as_it_is() {
    let stored = r#"{"coverage":{"watched":{"include":["a.*"],"exclude":[]}},"jobs":[{"number":1,"wanted":"all","after":"a.y"},{"number":4,"wanted":{"allBut":{"include":[],"exclude":["b.x"]}},"after":""},{"number":5,"wanted":{"matching":["c.*"]},"after":""},{"number":6,"wanted":{"named":"d.*"},"after":""}],"copies":[{"number":2,"name":"a.x","copied":3,"expected":9,"scan":{"natural":{"process":"p","trail":[4],"copiedThrough":4,"last":10}},"fellBack":false},{"number":3,"name":"a.y","copied":0,"expected":1,"scan":{"ranges":{"ranges":[{"from":null,"fromIsCopied":false,"to":"DgAAABBfaWQABwAAAAA="},{"from":"DgAAABBfaWQABwAAAAA=","fromIsCopied":false,"to":null}],"exact":true}},"fellBack":false}],"numbered":6}"#;
    let mut snapshots = Snapshots::of_everything();
    snapshots.watch(&filter(&["a"], &[]));
    let [natural, ranges] = ["a.x", "a.y"].map(|name| snapshots.begin(name.to_owned()).number);
    let start = Natural::new("p".to_owned(), 10);
    snapshots.plan(natural, Scan::Natural(start.clone()), 9);
    snapshots.advance(natural, &Advance::Natural(start.after_read(Some(4))), 3);
    snapshots.plan(ranges, Scan::by_ranges(vec![id(7)], 4, true), 1);
    snapshots.add(CollectionSelector::AllBut(filter(&[], &["b.x"])));
    snapshots.add(CollectionSelector::Matching(vec!["c".parse().unwrap()]));
    snapshots.add(CollectionSelector::Named("d.*".to_owned()));
    assert_eq!(serde_json::to_string(&snapshots).unwrap(), stored);
    assert_eq!(serde_json::from_str::<Snapshots>(stored).unwrap(), snapshots);
}

#[test]
fn empty_topics_spare_a_sweep_unless_there_was_a_gap() {
    let owes_sweep = |start_over: fn(&mut Snapshots, &Filter)| {
        let mut snapshots = Snapshots::default();
        start_over(&mut snapshots, &filter(&["a"], &[]));
        let job = snapshots.next_job_mut().unwrap();
        job.has_empty_topics = true;
        job.owes_sweep()
    };
    assert!(!owes_sweep(Snapshots::start_over));
    assert!(owes_sweep(Snapshots::start_over_after_gap));
}

#[test]
fn the_stored_form_of_what_decides_on_a_sweep_stays_as_it_is() {
    let stored = r#"{"coverage":{"watched":{"include":["a.*"],"exclude":[]}},"jobs":[{"number":1,"wanted":"all","after":"","since":{"t":5,"i":6},"empty":true,"afterGap":true}],"copies":[],"numbered":1,"gap":true}"#;
    let mut snapshots = Snapshots::default();
    snapshots.start_over_after_gap(&filter(&["a"], &[]));
    let job = snapshots.next_job_mut().unwrap();
    (job.since, job.has_empty_topics) = (Some(Timestamp::new(5, 6)), true);
    assert_eq!(serde_json::to_string(&snapshots).unwrap(), stored);
    assert_eq!(serde_json::from_str::<Snapshots>(stored).unwrap(), snapshots);
}

#[test]
fn the_stored_form_of_a_sharded_scan_stays_as_it_is() {
    let stored = r#"{"sharded":{"layout":{"sharding":{"chunks":"EwAAABJ1dWlkAAkAAAAAAAAAAA==","key":"EAAAABJrAAEAAAAAAAAAAA=="},"index":"EAAAABJrAAEAAAAAAAAAAA==","unmoved":{"version":{"t":5,"i":6},"since":{"t":5,"i":6}}},"direct":[["s0",{"process":"p","trail":[],"copiedThrough":0,"last":10}]],"ranges":[{"from":"EAAAABJrAAIAAAAAAAAAAA==","to":"EAAAABJrAAgAAAAAAAAAAA==","chunkEnd":"EAAAABJrAAUAAAAAAAAAAA==","crowd":{"end":"EAAAABJrAAMAAAAAAAAAAA==","after":"EgAAABJfaWQABAAAAAAAAAAA"},"greatest":"EAAAABJrAAcAAAAAAAAAAA=="}],"strays":["DgAAABBfaWQABwAAAAA="]}}"#;
    let key = |name: &str, value: i64| {
        let mut key = crate::raw::DocumentBuf::default();
        key.push_int64(name.as_bytes(), value);
        Key(key)
    };
    let time = crate::event::Timestamp::new(5, 6);
    let layout = Layout {
        since: None,
        sharding: Sharding { chunks: key("uuid", 9), key: key("k", 1) },
        index: key("k", 1),
        unmoved: Some(PlannedChunks { version: time, since: time }),
    };
    let mut scan = Sharded::new(
        layout,
        vec![("s0".to_owned(), Natural::new("p".to_owned(), 10))],
        &[key("k", 0), key("k", 8)],
    );
    let duplicates = Some(DuplicateKeys { end: key("k", 3), after: Some(key("_id", 4)) });
    assert!(scan.advance(&ShardedStep::Range(KeyRange {
        from: key("k", 2),
        to: key("k", 8),
        chunk_end: Some(key("k", 5)),
        duplicates,
        greatest: Some(key("k", 7)),
    })));
    let (old, new) = (id(7), key("k", 1));
    let replace =
        Change::Replace { key: crate::event::DocumentKey::Fields(old.document()), document: new.0.view() };
    assert!(scan.note_change(&replace));
    let scan = Scan::Sharded(scan);
    assert_eq!(serde_json::to_string(&scan).unwrap(), stored);
    assert_eq!(serde_json::from_str::<Scan>(stored).unwrap(), scan);
}

#[test]
fn any_stream_snapshots_the_target_of_a_rename() {
    let mut snapshots = Snapshots::default();
    snapshots.note_rename("b.x", "a.x", Timestamp::ZERO);
    assert_eq!(pending(&snapshots, &["a.x", "a.y", "b.x"]), ["a.x"]);
    snapshots.note_drop("a.x");
    assert!(!snapshots.is_busy());
}

fn after_a_restart(snapshots: &Snapshots) -> Snapshots {
    let stored = serde_json::to_vec(snapshots).unwrap();
    assert!(stored.len() <= 512 << 10, "{} bytes", stored.len());
    serde_json::from_slice(&stored).unwrap()
}

#[test]
fn only_the_largest_scans_lose_their_progress_in_a_restart() {
    let mut snapshots = Snapshots::default();
    for bytes in [10, 150_000, 3_000_000, 100_000] {
        let number = snapshots.begin(format!("a.{bytes}")).number;
        snapshots.plan(number, Scan::by_ranges(vec![id("x".repeat(bytes))], 1, true), 1);
    }
    let restarted = after_a_restart(&snapshots);
    let is_intact =
        restarted.running.iter().zip(&snapshots.running).map(|(stored, running)| stored == running);
    assert_eq!(Vec::from_iter(is_intact), [true, false, false, true]);
    assert!(restarted.running[1..3].iter().all(|snapshot| snapshot.scan.is_none()));
}

#[test]
fn too_many_jobs_are_merged_into_the_narrowest_that_covers_them_all() {
    let long = |n: usize| format!("{n:0>200}");
    let in_one_database = |n| format!("a.{}", long(n));
    let in_many = |n| format!("{}.x", long(n));
    for (names, others_pending) in [
        (Vec::from_iter((0..900).map(|n| format!("a.{n:0>100}"))), &[][..]),
        ((0..1100).map(in_one_database).collect(), &["a.other"]),
        ((0..1100).map(in_many).collect(), &["a.other", "b.other"]),
    ] {
        // A released optail may have stored any number.
        let rename = Some(Rename { from: long(0), at: Timestamp::ZERO });
        let job = |(name, number): (&String, _)| Job {
            rename: rename.clone(),
            ..Job::new(number, CollectionSelector::Named(name.clone()))
        };
        let jobs = names.iter().zip(1..).map(job).collect();
        let mut snapshots = Snapshots { jobs, numbered: 2000, ..Snapshots::default() };
        let restarted = after_a_restart(&snapshots);
        snapshots.add(CollectionSelector::Named("c.x".to_owned()));
        for merged in [restarted, snapshots] {
            assert!(
                merged.jobs.len() < names.len()
                    && names.iter().step_by(7).all(|name| merged.is_pending(name))
            );
            assert_eq!(pending(&merged, &["a.other", "b.other"]), others_pending);
        }
    }
}

#[test]
fn reread_ids_are_counted_once_and_their_room_is_freed_as_they_are_read() {
    let (mut reread, key) =
        (RereadIds::default(), Key(Document::new(&bytes(&doc! { "k": 1 })).unwrap().into()));
    let note = |reread: &mut RereadIds, n: usize| {
        let old = id(n as i32);
        let replace = Change::Replace {
            key: crate::event::DocumentKey::Fields(old.document()),
            document: key.0.view(),
        };
        reread.note(&replace, &key, &key)
    };
    let most = reread::MAX_BYTES / id(0).bytes().len();
    assert!((0..most).chain(0..most).all(|n| note(&mut reread, n)));
    reread.remove(&[id(0), id(-1)]);
    assert_eq!([note(&mut reread, most), note(&mut reread, most + 1)], [true, false]);
}
