//! Faults that seeds have found, each staged by hand. A seed would not do: any change to the code changes what it runs.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use serde_json::Value as Json;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};

use super::daemon::{Fleet, Process};
use super::faults::{Injector, expire_oplog};
use super::kafka::{SESSION_TIMEOUT, TopicRecord};
use super::link::Link;
use super::mirror::Mirrors;
use super::mongo::{
    MemberStatus, MongoModel, SimCollections, Writer, create_collection, discover, drop_collection,
};
use super::run::{in_virtual_time, keep_servers_running};
use super::scenario::{Mode, Profile, Scenario};
use super::world::{ProcessState, Published, Service, World, WorldState};
use crate::code::Code;
use crate::config::Start;
use crate::event::{EventId, GlobalPosition, Timestamp};
use crate::failure::Result;
use crate::kafka::MAX_TIME_UNCHECKED;
use crate::pipeline::Request;
use crate::snapshot::SnapshotRequest;
use crate::source::oplog::OplogConnector;
use crate::source::{Connector, Item, Source, SourceOptions};
use crate::state::{Checkpoint, ResumePoint};

/// In virtual time, all that can happen without a fault has happened by then.
const SETTLED: Duration = Duration::from_secs(3);

#[test]
fn a_restart_finds_a_prepared_transaction_that_a_cut_off_primary_lacks() {
    in_virtual_time(async {
        let world = cluster();
        world.with(|world| world.mongo.sets[0].cut_off_primary());
        sleep(SETTLED).await;
        let prepared = prepare_transaction(&world).await;
        // The new primary goes down, so that only the old one claims the role.
        let new_primary = world.with(|world| world.mongo.sets[0].primary.unwrap());
        world.with(|world| world.mongo.sets[0].set_state(new_primary, MemberStatus::Down));
        assert!(resume(&world, prepared).await.is_err_and(|failure| failure.is_transient()));

        world.with(|world| (0..3).for_each(|it| world.mongo.sets[0].set_state(it, MemberStatus::Up)));
        sleep(SETTLED).await;
        assert_eq!(unsettled_after_restart(&world, prepared).await, 2);
    });
}

#[test]
fn a_restart_finds_a_prepared_transaction_that_has_expired_on_the_primary() {
    in_virtual_time(async {
        let world = cluster();
        let prepared = prepare_transaction(&world).await;
        world.with(|world| expire_oplog(&mut world.mongo.sets[0].members[0]));
        assert_eq!(unsettled_after_restart(&world, prepared).await, 2);
    });
}

#[test]
fn a_transaction_whose_other_part_may_have_expired_on_every_member_is_a_gap() {
    in_virtual_time(async {
        let world = cluster();
        let prepared = prepare_transaction(&world).await;
        world.with(|world| world.mongo.sets[0].members.iter_mut().for_each(|it| _ = expire_oplog(it)));
        let mut source = resume(&world, prepared).await.unwrap();
        assert_eq!(source.open_transactions().oldest, Some(prepared.0));
        // Only the other shard, whose own part is still in its oplog, commits.
        world.with(|world| world.mongo.prepared[1].due = Instant::now());
        loop {
            match source.read(None).await.unwrap() {
                Some(Item::Gap(gap)) => return assert_eq!(gap.failure.code, Code::HistoryLost),
                Some(Item::Changes(batch)) => assert!(batch.events.events().is_empty()),
                _ => drop(source.wait(None).await.unwrap()),
            }
        }
    });
}

#[test]
fn a_pool_that_is_about_to_merge_its_tasks_does_not_confirm_a_snapshot_request() {
    in_virtual_time(async {
        let (world, scenario) = (cluster(), scenario(Mode::PoolShards));
        let mut fleet = Fleet::new(world.clone(), &scenario);
        fleet.supervise().await;
        sleep(SESSION_TIMEOUT * 2).await;
        assert_eq!(request_snapshot(&fleet.processes[0]).await, Some(Ok(1)));

        Injector { world: &world, scenario: &scenario, fleet: &mut fleet }.kill_all().await;
        sleep(SESSION_TIMEOUT).await;
        fleet.change_mode(&scenario, Mode::PoolStandby);
        fleet.supervise().await;
        assert_eq!(request_snapshot(&fleet.processes[0]).await, Some(Err(Code::DaemonBusy)));
    });
}

#[test]
fn a_replaced_daemon_does_not_confirm_a_snapshot_request() {
    in_virtual_time(async {
        let (world, fleet) = at_least_once_daemon().await;
        assert_eq!(request_snapshot(&fleet.processes[0]).await, Some(Ok(1)));
        write_later_claim(&world);
        assert_eq!(request_snapshot(&fleet.processes[0]).await, None);
    });
}

#[test]
fn a_daemon_that_cannot_check_its_claim_holds_back_later_changes() {
    in_virtual_time(async {
        let (world, _fleet) = at_least_once_daemon().await;
        world.with(|world| world.processes[0].cut_off_from = Some(Service::Kafka));
        write_later_claim(&world);
        sleep(MAX_TIME_UNCHECKED).await;
        insert(&world);
        // Several checks fail meanwhile.
        sleep(Duration::from_secs(40)).await;
        world.with(|world| world.processes[0].cut_off_from = None);
        sleep(SETTLED).await;
        assert_eq!(published_ids(&world), []);
    });
}

#[test]
fn no_snapshot_event_of_a_successor_is_older_than_a_change_of_the_daemon_that_it_replaces() {
    for mode in [Mode::AtLeastOnce, Mode::ExactlyOnce, Mode::PoolStandby] {
        in_virtual_time(async {
            let (world, mut fleet) = at_least_once_daemon().await;
            insert(&world);
            sleep(SETTLED).await;
            let cut_off = |process: usize, is_cut_off: bool| {
                world.with(|it| it.processes[process].cut_off_from = is_cut_off.then_some(Service::Kafka))
            };
            cut_off(0, true);
            // The older daemon reads this change, and its producer holds it until Kafka can be reached again.
            let writer = world.clone();
            tokio::task::spawn_local(async move {
                sleep(MAX_TIME_UNCHECKED - Duration::from_secs(1)).await;
                insert(&writer);
            });
            fleet.change_mode(&scenario(mode), mode);
            fleet.start(Arc::default());
            while request_snapshot(&fleet.processes[1]).await != Some(Ok(1)) {
                sleep(Duration::from_millis(10)).await;
            }
            cut_off(1, true);
            sleep(SETTLED).await;
            for process in [0, 1] {
                cut_off(process, false);
                sleep(SETTLED).await;
            }

            let ids = published_ids(&world);
            let first = ids.iter().position(|id| id.is_of_snapshot()).unwrap();
            assert!(
                first >= 2 && ids[..first].iter().all(|&change| change < ids[first]),
                "{mode:?}: {ids:?}"
            );
        });
    }
}

#[test]
fn a_drop_that_one_shard_has_lost_ends_the_documents_that_another_still_publishes() {
    for earlier_inserts in [0, 5] {
        in_virtual_time(async {
            let (world, scenario, mut fleet) = stream_to_compacted_topics(Mode::PoolShards).await;
            (0..earlier_inserts).for_each(|_| insert(&world));
            sleep(SETTLED).await;
            Injector { world: &world, scenario: &scenario, fleet: &mut fleet }.kill_all().await;

            // Enough for several batches, so that the snapshot gets its turn before the last.
            for _ in 0..200 {
                insert(&world);
                sleep(Duration::from_millis(50)).await;
            }
            drop_the_collection(&world);
            sleep(SESSION_TIMEOUT * 3).await;
            world.with(|world| world.mongo.sets[0].members.iter_mut().for_each(|it| _ = expire_oplog(it)));
            fleet.supervise().await;
            sleep(SESSION_TIMEOUT * 6).await;

            let (mut mirrors, events) =
                (Mirrors::default(), world.with(|it| it.kafka.take_committed_events()));
            events.iter().for_each(|event| mirrors.take(event));
            assert!(events.len() > 100, "the other shard's inserts are published");
            let verdict = world.with(|world| mirrors.check(&world.mongo, &world.kafka));
            assert_eq!(verdict, Ok(()), "after {earlier_inserts} inserts");
        });
    }
}

#[test]
fn a_sweep_deletes_a_key_again_whose_only_delete_in_a_partition_looks_like_a_repeat() {
    in_virtual_time(async {
        let (world, _, _fleet) = stream_to_compacted_topics(Mode::AtLeastOnce).await;
        (0..3).for_each(|_| insert(&world));
        sleep(SETTLED).await;
        // It is what a restart repeats here, if added partitions have moved the key away and back.
        let topic = world.with(|world| format!("optail.{}", world.mongo.collections[0].name().unwrap()));
        let (_, mut tombstone) = world.with(|world| world.kafka.records_from(&topic, 0)).remove(0);
        tombstone.json.clear();
        tombstone.record.as_mut().unwrap().operation = "delete";
        world.with(|world| world.kafka.produce(None, vec![tombstone], Vec::new())).unwrap();

        drop_the_collection(&world);
        sleep(SESSION_TIMEOUT * 3).await;
        let events = world.with(|world| world.kafka.take_committed_events());
        let tombstones = events.iter().filter(|it| it.json.is_empty()).flat_map(|it| &it.record);
        assert_eq!(tombstones.filter(|it| it.id.is_of_sweep()).count(), 3);
    });
}

/// It has one sharded collection.
fn cluster() -> World {
    let world = World::new(Rng::with_seed(1), MongoModel::new(true), None);
    world.with(|WorldState { mongo, rng, .. }| {
        create_collection(mongo, rng, true).unwrap();
        let owners = mongo.collections[0].chunks.iter_mut().zip([0, 1].into_iter().cycle());
        owners.for_each(|(chunk, shard)| *chunk = vec![(Timestamp::ZERO, shard)]);
    });
    tokio::task::spawn_local(keep_servers_running(world.clone()));
    world
}

fn scenario(mode: Mode) -> Scenario {
    let any = Scenario::choose(&mut Rng::with_seed(1));
    Scenario {
        mode,
        is_sharded: true,
        starts_with_snapshot: false,
        is_compacted: false,
        follow: "all",
        ..any
    }
}

/// Its daemons take a snapshot when history is lost.
async fn stream_to_compacted_topics(mode: Mode) -> (World, Scenario, Fleet) {
    let scenario = Scenario {
        profile: Profile::ExpiringHistory,
        starts_with_snapshot: true,
        looks_up: true,
        is_compacted: true,
        may_share_topics: false,
        ..scenario(mode)
    };
    let world = cluster();
    world.with(|world| world.kafka.is_compacted = true);
    let mut fleet = Fleet::new(world.clone(), &scenario);
    fleet.supervise().await;
    sleep(SESSION_TIMEOUT * 3).await;
    (world, scenario, fleet)
}

/// Inserts a document on each shard, in a transaction that stays open. Later noops follow on every replica set. Returns
/// when it was prepared, and a time after the noops.
async fn prepare_transaction(world: &World) -> (Timestamp, Timestamp) {
    let prepared = world.with(|WorldState { mongo, rng, .. }| {
        while mongo.prepared.is_empty() {
            Writer { mongo, rng, collection: 0, changes_shard_keys: false }.cross_shard_transaction();
        }
        mongo.prepared.sort_by_key(|part| part.set);
        mongo.prepared.iter_mut().for_each(|part| part.due += Duration::from_secs(3600));
        mongo.prepared[0].prepares.map(|(_, ts)| ts).into_iter().min().unwrap()
    });
    sleep(SETTLED).await;
    world.with(|world| world.mongo.sets.iter_mut().for_each(|set| _ = set.log_noop("periodic noop")));
    sleep(SETTLED).await;
    (prepared, world.with(|world| world.mongo.last_write().next()))
}

async fn resume(world: &World, (prepared, at): (Timestamp, Timestamp)) -> Result<impl Source + use<>> {
    world.with(|world| world.processes.push(ProcessState::default()));
    let deployment = Arc::new(discover(Link { world: world.clone(), process: 0 }).await?);
    let settings = Arc::new(scenario(Mode::Stdout).settings(Mode::Stdout));
    let connector = OplogConnector::new(settings, deployment, |it| Arc::new(SimCollections::new(it)));
    let shards = connector.locate(Start::At(GlobalPosition::before(at))).await?.shards;
    let mut checkpoint = Checkpoint::default();
    checkpoint.move_to(&ResumePoint::new(shards, Some(prepared)));
    let options = SourceOptions { until: None, faults: Default::default() };
    Ok(connector.open(&checkpoint, options).await?.source)
}

async fn unsettled_after_restart(world: &World, prepared: (Timestamp, Timestamp)) -> usize {
    let mut source = resume(world, prepared).await.unwrap();
    source.unsettled_documents(std::iter::empty()).await.unwrap().len()
}

/// It is streaming.
async fn at_least_once_daemon() -> (World, Fleet) {
    let world = cluster();
    let mut fleet = Fleet::new(world.clone(), &scenario(Mode::AtLeastOnce));
    fleet.supervise().await;
    sleep(SETTLED).await;
    (world, fleet)
}

fn write_later_claim(world: &World) {
    let claim = TopicRecord::Claim("later".to_owned());
    world.with(|world| world.kafka.produce(None, Vec::new(), vec![claim])).unwrap();
}

fn insert(world: &World) {
    world.with(|WorldState { mongo, rng, .. }| {
        Writer { mongo, rng, collection: 0, changes_shard_keys: false }.insert().unwrap();
        mongo.written.notify_one();
    });
}

fn drop_the_collection(world: &World) {
    world.with(|WorldState { mongo, rng, .. }| {
        drop_collection(mongo, rng).unwrap();
        mongo.written.notify_one();
    });
}

fn published_ids(world: &World) -> Vec<EventId> {
    let id_of =
        |event: Published| EventId::parse(serde_json::from_slice::<Json>(&event.json).ok()?["_id"].as_str()?);
    world.with(|world| world.kafka.take_committed_events()).into_iter().map(|it| id_of(it).unwrap()).collect()
}

/// How many collections it matches, or the code of the refusal. `None` if the daemon gives no answer.
async fn request_snapshot(process: &Process) -> Option<Result<usize, Code>> {
    let (reply, answer) = oneshot::channel();
    let request =
        SnapshotRequest { patterns: vec!["db".parse().unwrap()], purpose: Default::default(), reply };
    assert!(process.requests.send(Request::Snapshot(request)).await.is_ok());
    Some(answer.await.ok()?.map_err(|failure| failure.code))
}
