use proptest::prelude::*;

use super::ends::MAX_ENDS_BYTES;
use super::*;
use crate::event::{EventId, GlobalPosition, NO_SHARD, Namespace, Position, Timestamp};
use crate::state::checkpoint::Checkpoint;
use crate::state::position::{SetIdentity, ShardPosition};
use crate::testing::{filter, seeded};

fn on_stdout(include: &[&str], exclude: &[&str]) -> Scope {
    Scope { output: OutputName::Stdout, filter: filter(include, exclude) }
}

fn time(seconds: u32) -> Timestamp {
    Timestamp::new(seconds, 1)
}

fn moved(checkpoint: &Checkpoint, position: Position) -> Checkpoint {
    checkpoint.at(&[ShardPosition::new(SetIdentity { name: "rs".to_owned(), id: None }, None, position)])
}

/// Runs a daemon until `until`, over an oplog that has one write to each name in each second. Returns its events.
fn run(
    checkpoint: &mut Checkpoint,
    scope: Scope,
    names: &[&'static str],
    until: u32,
) -> Vec<(&'static str, u32)> {
    let own_directory = checkpoint.clone();
    if let Some(returning) =
        checkpoint.enter_scope(scope.clone(), Some(&own_directory)).and_then(|it| it.returning)
    {
        checkpoint.prepare_jump(Some(&returning));
        *checkpoint = moved(checkpoint, Position::Time { ts: returning.since.unwrap() });
    }
    checkpoint.prune_scopes();
    *checkpoint = Checkpoint::decode(&checkpoint.encode(), "a test").unwrap();
    let start = checkpoint.global_position().map_or(Position::Time { ts: time(1) }, |start| start.position);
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
    checkpoint.prune_scopes();
    assert_eq!(checkpoint.scopes, Some(Scopes::new(on_stdout(&[], &[]))));
}

#[test]
fn what_an_exclude_hid_stays_hidden() {
    let (mut checkpoint, names) = (Checkpoint::default(), ["a.open", "a.secret"]);
    run(&mut checkpoint, on_stdout(&["a"], &[]), &names, 1);
    assert_eq!(run(&mut checkpoint, on_stdout(&["a", "c"], &["a.secret"]), &names, 2), [("a.open", 2)]);
    assert_eq!(run(&mut checkpoint, on_stdout(&["b"], &[]), &names, 3), []);
    let again = run(&mut checkpoint, on_stdout(&["a"], &[]), &names, 4);
    assert_eq!(again, [("a.open", 3), ("a.open", 4), ("a.secret", 4)]);
}

#[test]
fn after_another_daemons_exclude_the_own_directory_gets_the_missed_events_and_any_other_a_snapshot() {
    let mut local = Checkpoint::default();
    run(&mut local, on_stdout(&[], &[]), &[], 1);
    let mut in_kafka = local.clone();
    in_kafka.enter_scope(on_stdout(&[], &["a"]), None);
    let (in_kafka, a) = (moved(&in_kafka, Position::After { ts: time(5) }), filter(&["a"], &[]).include);

    let returning =
        in_kafka.clone().enter_scope(on_stdout(&[], &[]), Some(&local)).unwrap().returning.unwrap();
    assert_eq!((&returning.patterns, returning.since), (&a, Some(time(1))));
    let change = in_kafka.clone().enter_scope(on_stdout(&[], &[]), None).unwrap();
    assert_eq!((change.readmitted, change.returning), (a, None));
}

#[test]
fn a_position_that_was_set_for_another_scope_does_not_move_this_one() {
    let mut local = Checkpoint::default();
    run(&mut local, on_stdout(&["a"], &[]), &[], 1);
    let mut in_kafka = local.clone();
    let set = |checkpoint: &Checkpoint| checkpoint.moved_by_hand(Some(GlobalPosition::before(time(9))), 1);
    run(&mut in_kafka, on_stdout(&["b"], &[]), &[], 2);
    for (mut moved, reached) in [(set(&in_kafka), time(1)), (set(&local), time(9).previous())] {
        moved.enter_scope(on_stdout(&["a"], &[]), Some(&local));
        assert_eq!(moved.reached(), reached);
    }
}

#[test]
fn a_state_directory_that_is_ahead_with_other_collections_hides_none_of_these() {
    let (mut in_kafka, mut local) = (Checkpoint::default(), Checkpoint::default());
    run(&mut in_kafka, on_stdout(&["a"], &[]), &[], 1);
    run(&mut local, on_stdout(&["b"], &[]), &[], 5);
    assert_eq!(in_kafka.enter_scope(on_stdout(&["a"], &[]), Some(&local)), None);
    assert!(!in_kafka.is_repeat(EventId::of_change(time(3), NO_SHARD, 0), Namespace::parse(b"a.x")));
}

#[test]
fn a_rule_that_names_another_topic_reroutes_only_its_collections() {
    let to_kafka = |rules| Scope {
        output: OutputName::Kafka { cluster: "c".to_owned(), topic: "t".to_owned(), rules },
        filter: filter(&["a"], &[]),
    };
    let (mut checkpoint, names) = (Checkpoint::default(), ["a.x", "a.y"]);
    let routed = to_kafka(vec![("*.x".parse().unwrap(), "other".to_owned())]);
    run(&mut checkpoint, to_kafka(Vec::new()), &names, 1);
    let change = checkpoint.clone().enter_scope(routed.clone(), None).unwrap();
    assert_eq!((change.is_unrelated, change.rerouted), (false, filter(&["a.x"], &[]).include));

    assert_eq!(run(&mut checkpoint, routed, &names, 2), [("a.x", 2), ("a.y", 2)]);
    assert_eq!(run(&mut checkpoint, to_kafka(Vec::new()), &names, 3), [("a.x", 2), ("a.x", 3), ("a.y", 3)]);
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
    fn whatever_is_included_by_turns_each_collection_gets_its_events_without_a_gap(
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
        let is_unwatched = |namespace: Namespace<'_>| !filters[2..].iter().any(|it| it.watches(namespace));
        let excludes = filters.iter().map(|it| it.exclude.iter().collect());
        let found = overlap::watched_by_both(&filters[0], &filters[1], excludes, is_unwatched);
        for namespace in NAMES.map(|name| Namespace::parse(name.as_bytes())) {
            if filters[..2].iter().all(|it| it.watches(namespace)) && is_unwatched(namespace) {
                prop_assert!(!found.is_empty(), "{}", namespace);
            }
        }
    }
}
