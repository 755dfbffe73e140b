//! A seeded mix of writes, operations on whole collections, and kills.

use anyhow::{Context, Result};
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};
use xtask::daemon::{Optail, Run};
use xtask::pool::{Pool, ROOT};
use xtask::servers::{Cluster, MongoClient};

use super::operations::{Operation, Workload};
use super::{CHANGE_EVENTS, COMPACTED, DEBEZIUM, DOCUMENTS, ensure_mirror};
use crate::fixtures::*;

/// It starts at the present, and takes no snapshot that the operations do not cause.
fn watching_all_databases(client: &MongoClient, uri: &str) -> Result<Stream> {
    let stream = Stream::through(client, uri)?.to(&BROKER).with(&COMPACTED);
    let include = format!("{}*", stream.name);
    Ok(stream.with(&["--include", &include, "--exclude", "*.staging", "--partitions", "2"]))
}

fn ensure_all_mirrored(workload: &Workload<'_>, streams: &[String]) -> Result<()> {
    for collection in workload.operations().into_iter().map(|operation| workload.collection(operation)) {
        for stream in streams {
            ensure_mirror(&BROKER, &format!("{stream}.{}", collection.namespace()), &collection)?;
        }
    }
    Ok(())
}

/// First each operation acts on its own collection, and then some act on each other's. `between` follows each.
fn round(
    workload: &mut Workload<'_>,
    streams: &[String],
    is_mixed: bool,
    mut between: impl FnMut(&mut StdRng) -> Result<()>,
) -> Result<()> {
    use Operation::*;
    let mut operations = workload.operations();
    operations.shuffle(&mut workload.rng);
    for &operation in &operations {
        let is_mixed = is_mixed && [Drop, Reload, RenameAway, RenameOver, AddPartitions].contains(&operation);
        let other =
            *[Reload, RenameOver, AddPartitions, ChangeIdType].choose(&mut workload.rng).context("none")?;
        let target = workload.collection(if is_mixed { other } else { operation });
        workload.write(&target, 10)?;
        workload.apply(operation, &target, streams).with_context(|| format!("{operation:?}"))?;
        if ![Drop, DropDatabase, RenameAway].contains(&operation) || is_mixed {
            workload.write(&target, 3)?;
        }
        between(&mut workload.rng)?;
    }
    Ok(())
}

fn write_to_all(workload: &mut Workload<'_>) -> Result<()> {
    workload
        .operations()
        .into_iter()
        .try_for_each(|operation| workload.write(&workload.collection(operation), 20))
}

fn catch_up(daemons: &[Optail]) -> Result<()> {
    let runs = daemons.iter().map(|it| it.spawn(&["--until", "now"])).collect::<Result<Vec<_>>>()?;
    runs.into_iter().try_for_each(|run| run.exits_with(0).map(drop))
}

fn every_format_stays_a_mirror(client: &MongoClient, uri: &str, cluster: Option<&Cluster>) -> Result<()> {
    let stream = watching_all_databases(client, uri)?;
    let formats: [(&[&str], _); 3] =
        [(&DOCUMENTS, "at-least-once"), (&DEBEZIUM, "exactly-once"), (&CHANGE_EVENTS, "at-least-once")];
    let names = Vec::from_iter((0..formats.len()).map(|number| format!("{}f{number}", stream.name)));
    let daemons = formats.iter().zip(&names).map(|((format, delivery), name)| {
        Ok(stream.optail.on_another_host()?.with(format).with(&["--name", name, "--delivery", delivery]))
    });
    let daemons = daemons.collect::<Result<Vec<_>>>()?;
    let mut workload =
        Workload { client, cluster, prefix: &stream.name, rng: StdRng::seed_from_u64(seed()?) };
    write_to_all(&mut workload)?;
    catch_up(&daemons)?;

    for is_mixed in [false, true] {
        let mut runs = daemons.iter().map(|it| it.start(&[])).collect::<Result<Vec<Run>>>()?;
        round(&mut workload, &names, is_mixed, |rng| {
            if rng.random_bool(0.3) {
                let victim = rng.random_range(0..runs.len());
                runs.remove(victim).kill()?;
                runs.insert(victim, daemons[victim].start(&[])?);
            }
            Ok(())
        })?;
        // The last kill comes while a sweep is under way.
        workload.apply(Operation::Reload, &workload.collection(Operation::Reload), &names)?;
        for mut run in runs {
            run.wait_for("sweep-started", &[])?;
            run.kill()?;
        }
        catch_up(&daemons)?;
        ensure_all_mirrored(&workload, &names)?;
    }

    // It also holds each key to the partition where it belongs.
    let _runs = daemons.iter().map(|it| it.spawn(&[])).collect::<Result<Vec<_>>>()?;
    for verification in daemons.iter().map(|it| it.verify(&[])).collect::<Result<Vec<_>>>()? {
        assert_eq!(verification.exits_with(0)?.output()?, "");
    }
    Ok(())
}

#[test]
fn on_a_replica_set() -> Result<()> {
    every_format_stays_a_mirror(&REPLICA_SET, &REPLICA_SET.uri(), None)
}

#[test]
fn on_a_cluster() -> Result<()> {
    every_format_stays_a_mirror(&CLUSTER, &CLUSTER.uri(), Some(&CLUSTER))
}

fn a_pool_keeps_a_mirror(mode: &str) -> Result<()> {
    let stream = watching_all_databases(&CLUSTER, &CLUSTER.uri())?.with(&DOCUMENTS).with(&["--key", "id"]);
    let names = [stream.name.clone()];
    let rng = StdRng::seed_from_u64(seed()?);
    let mut workload = Workload { client: &CLUSTER, cluster: Some(&CLUSTER), prefix: &stream.name, rng };
    let mut pool = Pool::new(&stream.optail, &CLUSTER.uri(), mode).with_short_session_timeout();
    pool.add(&[])?;
    pool.add(&[])?;
    write_to_all(&mut workload)?;
    pool.wait_until_past(CLUSTER.mark()?)?;
    round(&mut workload, &names, false, |_| Ok(()))?;

    let owner = pool.owner(ROOT)?;
    pool.run(owner)?.wait_for("sweep-started", &[])?;
    pool.kill(owner)?;
    round(&mut workload, &names, true, |_| Ok(()))?;
    let verified = pool.outsider()?.verify(&[])?.exits_with(0).with_context(|| pool.logs())?;
    assert_eq!(verified.output()?, "");
    ensure_all_mirrored(&workload, &names)
}

#[test]
fn in_a_pool_that_is_split_by_shard() -> Result<()> {
    a_pool_keeps_a_mirror("shards")
}

#[test]
#[ignore = "full tier: its one task is the stream of a lone daemon"]
fn in_a_pool_with_a_standby() -> Result<()> {
    a_pool_keeps_a_mirror("standby")
}
