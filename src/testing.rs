//! Shared by the unit tests.

use clap::{Args, FromArgMatches};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::config::{Flags, Settings};
use crate::event::{Change, DocumentKey, Event, EventId, Filter, NO_SHARD, Namespace, Timestamp};
use crate::raw::Document;

/// The same cases on every run.
pub fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(0x09_7a11),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

/// Entries are decoded on the main thread, whose stack is larger than a test's.
pub fn on_main_stack<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let thread = std::thread::Builder::new().stack_size(crate::raw::STACK_BYTES);
    std::thread::scope(|scope| thread.spawn_scoped(scope, work).unwrap().join().unwrap())
}

pub fn filter(include: &[&str], exclude: &[&str]) -> Filter {
    let parse = |patterns: &[&str]| patterns.iter().map(|pattern| pattern.parse().unwrap()).collect();
    Filter { include: parse(include), exclude: parse(exclude), ..Filter::default() }
}

pub fn bytes(document: &bson::Document) -> Vec<u8> {
    document.to_vec().unwrap()
}

/// The insert of a document that has an `_id`.
pub fn insert_of(document: &[u8]) -> Event<'_> {
    let document = Document::new(document).unwrap();
    let change = Change::Insert { key: DocumentKey::Id(document.at(b"_id").unwrap()), document };
    Event::as_of_its_id(
        EventId::of_change(Timestamp::new(1, 2), NO_SHARD, 3),
        Namespace::parse(b"a.b"),
        change,
    )
}

/// One of `samples` with a few bytes overwritten. The outer frame is spared, or nothing inside would be read.
pub fn damaged(samples: Vec<Vec<u8>>) -> impl Strategy<Value = Vec<u8>> {
    let byte = prop_oneof![any::<u8>(), 0..20u8];
    let edits = prop::collection::vec((any::<prop::sample::Index>(), byte), 1..4);
    (prop::sample::select(samples), edits).prop_map(|(mut bytes, edits)| {
        for (at, byte) in edits {
            let at = 4 + at.index(bytes.len() - 5);
            bytes[at] = byte;
        }
        bytes
    })
}

/// The settings of `optail run` with these flags.
pub fn settings(flags: &[&str]) -> Settings {
    let matches =
        Flags::augment_args(clap::Command::new("optail")).get_matches_from([&["optail"], flags].concat());
    Settings::new(Flags::from_arg_matches(&matches).unwrap()).unwrap()
}
