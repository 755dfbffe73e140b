use super::snapshot::CollectionSelector;
use super::*;
use crate::event::{GlobalPosition, Position, ShardId, Timestamp};

fn set(name: &str, id: Option<&str>) -> SetIdentity {
    SetIdentity { name: name.to_owned(), id: id.map(str::to_owned) }
}

fn at(set: SetIdentity, position: Position) -> [ShardPosition; 1] {
    [ShardPosition::new(set, None, position)]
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
    let checkpoint = checkpoint.at(&[ShardPosition::in_new_shard(config, after(5))]);
    assert_eq!(String::from_utf8(checkpoint.encode()).unwrap(), stored);
    assert_eq!(Checkpoint::decode(stored.as_bytes(), "a test").as_ref(), Ok(&checkpoint));
    assert!(checkpoint.check_belongs_to(&set("cfg", None), false, "").is_err(), "its config server alone");

    let by_hand = r#"{"version":1,"movedAt":1,"sets":{"*":{"replicaSetId":null,"position":{"kind":"after","ts":{"t":5,"i":1}},"shardNumber":7}}}"#;
    let resumption = Checkpoint::decode(by_hand.as_bytes(), "a test").unwrap().resumption();
    assert_eq!(resumption, Resumption::At(GlobalPosition { shard: ShardId(7), position: after(5) }));
}

#[test]
fn version_3_keeps_its_form() {
    let stored = r#"{"version":3,"movedAt":0,"sets":{"/mongos":{"replicaSetId":null,"position":{"kind":"after","ts":{"t":5,"i":1}},"shard":{"name":"config","hosts":""},"shardNumber":4294967294}},"lastEvent":{"ts":{"t":5,"i":1},"ns":"a.b"},"shardsBehindMongos":["s0"]}"#;
    let mut checkpoint =
        Checkpoint::default().at(&[ShardPosition::through_mongos(SetIdentity::behind_mongos(), after(5))]);
    checkpoint.last_event = Some(LastEvent { ts: Timestamp::new(5, 1), ns: "a.b".to_owned() });
    checkpoint.shards_behind_mongos.insert("s0".to_owned());
    assert_eq!(String::from_utf8(checkpoint.encode()).unwrap(), stored);
    assert_eq!(Checkpoint::decode(stored.as_bytes(), "a test"), Ok(checkpoint));
}

#[test]
fn what_is_kept_of_added_and_removed_shards_keeps_its_form() {
    let stored = r#"{"version":1,"movedAt":0,"sets":{},"removedParts":[{"session":"0500000000","number":1,"prepared":{"t":5,"i":1},"committed":{"t":5,"i":2},"writes":[{"document":7,"ordinal":0,"effect":"insert"}]}],"shardAddedBy":{"t":6,"i":1}}"#;
    let checkpoint = Checkpoint::decode(stored.as_bytes(), "a test").unwrap();
    assert_eq!(String::from_utf8(checkpoint.encode()).unwrap(), stored);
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
fn the_checkpoint_in_kafka_wins_unless_the_local_one_was_moved_by_hand() {
    let [behind, ahead] =
        [1, 2].map(|seconds| Checkpoint::default().at(&at(set("rs", None), after(seconds))));
    assert_eq!(Checkpoint::choose(Some(ahead.clone()), Some(behind.clone())), Some(behind.clone()));
    let reset = behind.moved_by_hand(None, 1);
    let printed_since = reset.at(&at(set("rs", None), after(9)));
    assert_eq!(Checkpoint::choose(Some(reset.clone()), Some(ahead.clone())), Some(reset));
    assert_eq!(Checkpoint::choose(Some(printed_since), Some(ahead.clone())), Some(ahead));
}

fn shard(name: &str, seconds: u32) -> ShardPosition {
    let address = ShardAddress { name: name.to_owned(), hosts: format!("{name}-set/h:1") };
    ShardPosition::in_new_shard(address, Position::Time { ts: Timestamp::new(seconds, 0) })
}

/// As the root does with the shards that it stands in.
fn spawn_tasks(table: &mut CheckpointTable, positions: &[ShardPosition]) {
    let fresh = Checkpoint { task: Some(Task::root("d".to_owned())), ..Checkpoint::default() };
    let mut root = table.root.insert(table.root.clone().unwrap_or(fresh).at(positions)).clone();
    let spawned = table.spawn_tasks(&mut root);
    table.shards.extend(spawned.into_iter().map(|it| (it.task.clone().unwrap().shard, it)));
    table.root = Some(root);
}

fn split() -> CheckpointTable {
    let mut table = CheckpointTable::default();
    spawn_tasks(&mut table, &[CONFIG_SHARD, "a", "b"].map(|name| shard(name, 10)));
    table
}

fn advance(table: &mut CheckpointTable, name: &str, positions: &[ShardPosition]) {
    let task = if name == CONFIG_SHARD { table.root.as_mut() } else { table.shards.get_mut(name) }.unwrap();
    *task = task.at(positions);
}

fn slots(table: &CheckpointTable) -> Vec<(&str, i32)> {
    table.live_tasks().map(|(task, _)| (task.shard.as_str(), task.slot)).collect()
}

#[test]
fn version_2_keeps_its_form() {
    let root = r#"{"version":2,"movedAt":0,"sets":{"config-set":{"replicaSetId":null,"position":{"kind":"time","ts":{"t":10,"i":0}},"shard":{"name":"config","hosts":"config-set/h:1"}}},"unit":{"division":"d","shard":"config","slot":0,"heard":0,"founded":["a","b"]}}"#;
    assert_eq!(String::from_utf8(split().root.unwrap().encode()).unwrap(), root);
    let task = r#"{"version":2,"movedAt":0,"sets":{},"snapshots":{"coverage":"notWanted","jobs":[{"number":1,"wanted":{"named":"a.b"},"after":"","only":{"since":{"t":1,"i":2},"shardKey":"BQAAAAA=","strays":[]}}],"copies":[],"numbered":1},"unit":{"division":"d","shard":"a","slot":3,"heard":7,"arrived":{"t":5,"i":6},"bequests":[{"at":{"t":5,"i":6},"heir":"b","wanted":{"named":"a.b"},"only":null}],"closed":true}}"#;
    let merged = r#"{"version":2,"movedAt":0,"sets":{},"floors":{"rs":{"kind":"after","ts":{"t":5,"i":1}}}}"#;
    for stored in [root, task, merged] {
        assert_eq!(Checkpoint::decode(stored.as_bytes(), "a test").unwrap().encode(), stored.as_bytes());
    }
    let request = PoolSnapshotRequest {
        epoch: "d".to_owned(),
        patterns: vec!["a".parse().unwrap()],
        ..Default::default()
    };
    assert_eq!(serde_json::to_string(&request).unwrap(), r#"{"division":"d","patterns":["a.*"]}"#);
}

#[test]
fn a_finished_tasks_slot_is_reused_and_a_live_task_is_never_spawned_twice() {
    let mut table = split();
    assert_eq!(slots(&table), [(CONFIG_SHARD, 0), ("a", 0), ("b", 1)]);
    advance(&mut table, "a", &[shard(CONFIG_SHARD, 20)]);
    spawn_tasks(&mut table, &[CONFIG_SHARD, "b", "c", "d"].map(|name| shard(name, 30)));
    assert_eq!(slots(&table), [(CONFIG_SHARD, 0), ("b", 1), ("c", 0), ("d", 2)]);
    assert_eq!(table.live_task("b").unwrap().reached().seconds, 9);

    assert_eq!(table.missing_task(), None);
    table.shards.remove("c");
    assert_eq!(table.missing_task(), Some("c"));
}

#[test]
fn a_sweep_that_a_removed_shard_has_left_is_owed_once_and_ends() {
    let mut table = split();
    let owe = |table: &mut CheckpointTable| {
        let selector = CollectionSelector::Named("a.b".to_owned());
        table.shards.get_mut("a").unwrap().sweeps.owe(selector, SweepCause::Drop, Timestamp::new(15, 1));
    };
    let take_on = |table: &mut CheckpointTable| {
        let mut root = table.root.clone().unwrap();
        table.share_sweeps(&mut root);
        table.root = Some(root);
    };
    let owed = |table: &CheckpointTable| table.merged().unwrap().sweeps.owed().len();
    owe(&mut table);
    advance(&mut table, "a", &[shard(CONFIG_SHARD, 20)]);
    assert_eq!(owed(&table), 1);
    take_on(&mut table);
    assert_eq!(owed(&table), 1);
    table.root.as_mut().unwrap().sweeps.finish(|_| true);
    assert_eq!(owed(&table), 0);

    // The shard is added again, and its next sweep must not pass for the one that is done.
    spawn_tasks(&mut table, &[CONFIG_SHARD, "a"].map(|name| shard(name, 30)));
    owe(&mut table);
    take_on(&mut table);
    assert_eq!(table.root.unwrap().sweeps.owed().len(), 1);
}

#[test]
fn a_recipient_waits_for_its_donor_alone_or_for_the_root_if_the_donor_has_no_task() {
    let (mut table, time) = (split(), Timestamp::new(15, 1));
    let awaited = |table: &CheckpointTable| {
        [Some("a"), Some("new"), None].map(|it| table.awaited(it, time).map(str::to_owned))
    };
    let named = |names: [&str; 3]| names.map(|name| (!name.is_empty()).then(|| name.to_owned()));
    assert_eq!(awaited(&table), named(["a", CONFIG_SHARD, CONFIG_SHARD]));

    table.shards.get_mut("a").unwrap().task.as_mut().unwrap().barrier = Some(time);
    advance(&mut table, CONFIG_SHARD, &[shard(CONFIG_SHARD, 20), shard("new", 20)]);
    assert_eq!(awaited(&table), named(["", CONFIG_SHARD, CONFIG_SHARD]));
    advance(&mut table, CONFIG_SHARD, &[shard(CONFIG_SHARD, 20)]);
    assert_eq!(awaited(&table), named(["", "", "b"]));

    advance(&mut table, "b", &[shard(CONFIG_SHARD, 10), shard("b", 20)]);
    assert_eq!(table.awaited(None, time), Some("b"), "it has yet to read that far in the config server");
}

#[test]
fn a_merged_stream_never_goes_back_behind_what_a_task_published() {
    let mut table = split();
    advance(&mut table, "a", &[shard(CONFIG_SHARD, 50), shard("a", 50)]);
    let merged = table.merged().unwrap();
    let seconds = |checkpoint: &Checkpoint| {
        Vec::from_iter(checkpoint.positions().iter().map(|it| it.position.ts().seconds))
    };
    assert_eq!((seconds(&merged), &merged.task), (vec![50, 10, 10], &None));

    let mut advanced = merged.clone();
    advanced.move_to(&merged.resume_point().advanced_to(GlobalPosition::before(Timestamp::new(20, 0))));
    assert_eq!(seconds(&advanced), [50, 20, 20]);

    let open_since = |seconds| {
        let mut further = merged.at(&[CONFIG_SHARD, "a", "b"].map(|name| shard(name, 60)));
        further.prepared_since = Some(Timestamp::new(seconds, 0));
        further.forget_passed_split();
        further
    };
    assert!(open_since(40).split_through().is_some());
    assert!(open_since(55).encode().starts_with(br#"{"version":1,"#));
}

#[test]
fn a_job_for_a_new_shards_databases_does_not_stand_in_for_a_running_snapshot() {
    let mut table = split();
    table.shards.get_mut("a").unwrap().snapshots.begin("db.begun".to_owned());
    table.root.as_mut().unwrap().snapshots.add(CollectionSelector::OfShard("c".to_owned()));
    let mut merged = table.merged().unwrap().snapshots;
    merged.close_job();
    assert_eq!(merged.next_job().and_then(|job| job.selector.name()), Some("db.begun"));
}

#[test]
fn a_merged_stream_keeps_every_pending_snapshot_and_request_of_its_tasks() {
    let mut table = split();
    let a = table.shards.get_mut("a").unwrap();
    a.snapshots.add(CollectionSelector::Named("db.begun".to_owned()));
    a.snapshots.begin("db.begun".to_owned());
    for (seconds, name) in [(5, "db.taken"), (20, "db.bequeathed")] {
        let (at, selector) = (Timestamp::new(seconds, 0), CollectionSelector::Named(name.to_owned()));
        a.task.as_mut().unwrap().handoffs.push(SnapshotHandoff {
            purpose: Default::default(),
            at,
            recipient: Some("b".to_owned()),
            selector,
            only: None,
        });
    }
    for (offset, epoch, name) in [(1, "d", "db.requested"), (2, "earlier", "db.stale")] {
        table.requests.insert(
            offset,
            PoolSnapshotRequest {
                epoch: epoch.to_owned(),
                patterns: vec![name.parse().unwrap()],
                ..Default::default()
            },
        );
    }
    let pending = table.merged().unwrap().snapshots;
    let names = ["db.begun", "db.bequeathed", "db.requested", "db.taken", "db.stale"];
    assert_eq!(names.map(|name| pending.is_pending(name)), [true, true, true, false, false]);
}
