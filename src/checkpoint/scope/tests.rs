use proptest::prelude::*;

use super::*;
use crate::checkpoint::SetIdentity;
use crate::event::NO_SHARD;
use crate::testing::{filter, seeded};

fn on_stdout(include: &[&str], exclude: &[&str]) -> Scope {
    Scope { output: OutputName::Stdout, filter: filter(include, exclude) }
}

fn time(seconds: u32) -> Timestamp {
    Timestamp::new(seconds, 1)
}

fn moved(checkpoint: &Checkpoint, position: Position) -> Checkpoint {
    checkpoint.at(&[Standing::new(SetIdentity { name: "rs".to_owned(), id: None }, None, position)])
}

/// Runs a daemon until `until`, over an oplog that has one write to each name in each second. Returns its events.
fn run(
    checkpoint: &mut Checkpoint,
    scope: Scope,
    names: &[&'static str],
    until: u32,
) -> Vec<(&'static str, u32)> {
    let returning = checkpoint.enter_scope(scope.clone(), None).and_then(|change| change.returning);
    if let Some(ts) = returning.and_then(|returning| returning.since) {
        *checkpoint = moved(checkpoint, Position::Time { ts });
    }
    *checkpoint = Checkpoint::decode(&checkpoint.clone().with_scopes_pruned().encode(), "a test").unwrap();
    let start = checkpoint.cut().map_or(Position::Time { ts: time(1) }, |cut| cut.position);
    let writes = (1..=until).flat_map(|second| names.iter().map(move |&name| (name, second)));
    let is_published = |&(name, second): &(&str, u32)| {
        let (id, namespace) =
            (EventId::of_change(time(second), NO_SHARD, 0), Namespace::parse(name.as_bytes()));
        !start.has_passed(id.ts) && scope.filter.watches(namespace) && !checkpoint.is_repeat(id, namespace)
    };
    let events = writes.filter(is_published).collect();
    *checkpoint = moved(checkpoint, start.or_later(Position::After { ts: time(until) }));
    events
}

#[test]
fn a_collection_that_returns_gets_what_it_missed_and_a_new_one_starts_where_the_stream_was() {
    let (mut checkpoint, names) = (Checkpoint::default(), ["a.x", "b.x", "c.x"]);
    assert_eq!(run(&mut checkpoint, on_stdout(&["a", "b"], &[]), &names, 1), [("a.x", 1), ("b.x", 1)]);
    assert_eq!(run(&mut checkpoint, on_stdout(&["a"], &[]), &names, 2), [("a.x", 2)]);
    let widened = run(&mut checkpoint, on_stdout(&[], &[]), &names, 3);
    assert_eq!(widened, [("b.x", 2), ("a.x", 3), ("b.x", 3), ("c.x", 3)]);
    assert_eq!(checkpoint.with_scopes_pruned().scopes.unwrap().ends, []);
}

#[test]
fn what_an_exclude_hid_stays_hidden() {
    let (mut checkpoint, names) = (Checkpoint::default(), ["a.open", "a.secret"]);
    run(&mut checkpoint, on_stdout(&["a"], &[]), &names, 1);
    assert_eq!(run(&mut checkpoint, on_stdout(&["a"], &["a.secret"]), &names, 2), [("a.open", 2)]);
    assert_eq!(run(&mut checkpoint, on_stdout(&["b"], &[]), &names, 3), []);
    let again = run(&mut checkpoint, on_stdout(&["a"], &[]), &names, 4);
    assert_eq!(again, [("a.open", 3), ("a.open", 4), ("a.secret", 4)]);
}

#[test]
fn the_state_folder_shows_that_an_exclude_was_another_daemons() {
    let mut local = Checkpoint::default();
    run(&mut local, on_stdout(&[], &[]), &[], 1);
    let mut copy = local.clone();
    run(&mut copy, on_stdout(&[], &["a"]), &[], 5);
    let returning = copy.enter_scope(on_stdout(&[], &[]), Some(&local)).unwrap().returning.unwrap();
    assert_eq!((returning.patterns, returning.since), (filter(&["a"], &[]).include, Some(time(1))));
}

#[test]
fn the_ends_of_scopes_are_bounded() {
    let mut checkpoint = Checkpoint::default();
    for second in 1..40 {
        run(&mut checkpoint, on_stdout(&[&format!("db.{}{second}", "x".repeat(8000))], &[]), &[], second);
    }
    assert!(checkpoint.encode().len() < MAX_ENDS_BYTES + 9000);
}

const NAMES: [&str; 6] = ["a.x", "a.y", "a.xy", "b.x", "b.y", "ab.x"];

fn patterns() -> impl Strategy<Value = Vec<&'static str>> {
    prop::sample::subsequence(vec!["a", "b", "a.x", "a.x*", "a.*y", "*.x", "a*", "*b.x", "b.y"], 0..3)
}

proptest! {
    #![proptest_config(seeded(256))]

    /// A run may also be stopped while it goes back, before it has come as far as the one before it.
    #[test]
    fn whatever_is_included_by_turns_each_collection_gets_an_unbroken_run_of_events(
        runs in prop::collection::vec((patterns(), 0..4u32), 1..8),
    ) {
        let (mut checkpoint, mut events, mut now) = (Checkpoint::default(), Vec::new(), 4);
        for (include, lag) in runs {
            now += 1;
            events.extend(run(&mut checkpoint, on_stdout(&include, &[]), &NAMES, now - lag));
        }
        events.extend(run(&mut checkpoint, on_stdout(&[], &[]), &NAMES, now + 1));
        for name in NAMES {
            let seconds = Vec::from_iter(events.iter().filter(|it| it.0 == name).map(|it| it.1));
            prop_assert_eq!(&seconds, &Vec::from_iter(seconds[0]..=now + 1), "{}", name);
        }
    }

    #[test]
    fn a_name_that_two_filters_watch_and_others_do_not_is_always_found(
        filters in prop::collection::vec((patterns(), patterns()), 2..5),
    ) {
        let filters = Vec::from_iter(filters.iter().map(|(include, exclude)| filter(include, exclude)));
        let found = overlap::watched_by_both(&filters[0], &filters[1], &Vec::from_iter(&filters[2..]));
        for namespace in NAMES.map(|name| Namespace::parse(name.as_bytes())) {
            let watches = |filter: &Filter| filter.watches(namespace);
            if filters[..2].iter().all(watches) && !filters[2..].iter().any(watches) {
                prop_assert!(!found.is_empty(), "{}", namespace);
            }
        }
    }
}
