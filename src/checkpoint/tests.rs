use super::*;

fn set(name: &str, id: Option<&str>) -> SetIdentity {
    SetIdentity { name: name.to_owned(), id: id.map(str::to_owned) }
}

fn at(set: SetIdentity, position: Position) -> [Standing; 1] {
    [Standing::new(set, None, position)]
}

fn after(seconds: u32) -> Position {
    Position::After { ts: Timestamp::new(seconds, 1) }
}

#[test]
fn version_1_keeps_its_form() {
    let stored = r#"{"version":1,"movedAt":0,"sets":{"rs":{"replicaSetId":"ab","position":{"kind":"within","ts":{"t":5,"i":6},"index":7}}}}"#;
    let position = Position::Within { ts: Timestamp::new(5, 6), index: 7 };
    let checkpoint = Checkpoint::default().at(&at(set("rs", Some("ab")), position));
    assert_eq!(String::from_utf8(checkpoint.encode()).unwrap(), stored);
    assert_eq!(Checkpoint::decode(stored.as_bytes(), "a test"), Ok(checkpoint));
}

#[test]
fn version_1_keeps_its_form_on_a_cluster() {
    let stored = r#"{"version":1,"movedAt":0,"sets":{"cfg":{"replicaSetId":null,"position":{"kind":"after","ts":{"t":5,"i":1}},"shard":{"name":"config","hosts":"cfg/h:1"}}},"preparedSince":{"t":4,"i":0}}"#;
    let config = ShardAddress { name: CONFIG_SHARD.to_owned(), hosts: "cfg/h:1".to_owned() };
    let checkpoint = Checkpoint { prepared_since: Some(Timestamp::new(4, 0)), ..Checkpoint::default() };
    let checkpoint = checkpoint.at(&[Standing::in_new_shard(config, after(5))]);
    assert_eq!(String::from_utf8(checkpoint.encode()).unwrap(), stored);
    assert_eq!(Checkpoint::decode(stored.as_bytes(), "a test").as_ref(), Ok(&checkpoint));
    assert!(checkpoint.check_belongs_to(&set("cfg", None), false, "").is_err(), "its config server alone");

    let by_hand = r#"{"version":1,"movedAt":1,"sets":{"*":{"replicaSetId":null,"position":{"kind":"after","ts":{"t":5,"i":1}},"shardNumber":7}}}"#;
    let resumption = Checkpoint::decode(by_hand.as_bytes(), "a test").unwrap().resumption();
    assert_eq!(resumption, Resumption::At(Cut { shard: 7, position: after(5) }));
}

#[test]
fn a_newer_format_is_refused() {
    let failure = Checkpoint::decode(br#"{"version":99,"other":[]}"#, "a test").unwrap_err();
    assert!(failure.cause.contains("format version 99"), "{failure}");
}

#[test]
fn the_id_decides_where_both_are_known_and_the_name_otherwise() {
    let checkpoint = Checkpoint::default().at(&at(set("rs", Some("a")), after(1)));
    let accepts = |name, id| checkpoint.check_belongs_to(&set(name, id), false, "").is_ok();
    assert!(accepts("rs", Some("a")) && accepts("renamed", Some("a")) && accepts("rs", None));
    assert!(!accepts("rs", Some("b")) && !accepts("other", None));
    assert_eq!(checkpoint.at(&at(set("rs", None), after(1))), checkpoint);
}

#[test]
fn the_copy_wins_unless_the_local_one_was_moved_by_hand() {
    let [behind, ahead] =
        [1, 2].map(|seconds| Checkpoint::default().at(&at(set("rs", None), after(seconds))));
    assert_eq!(Checkpoint::choose(Some(ahead.clone()), Some(behind.clone())), Some(behind.clone()));
    let reset = behind.moved_by_hand(None);
    let printed_since = reset.at(&at(set("rs", None), after(9)));
    assert_eq!(Checkpoint::choose(Some(reset.clone()), Some(ahead.clone())), Some(reset));
    assert_eq!(Checkpoint::choose(Some(printed_since), Some(ahead.clone())), Some(ahead));
}
