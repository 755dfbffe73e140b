//! Snapshots of a collection that is ten times as large as the server's cache, with ids in random order.
//!
//! The machine's memory would hold the server's files all the same. So those are evicted from the page cache again and again
//! while a snapshot runs, and the server has to read its disk.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bson::spec::BinarySubtype;
use bson::{Binary, doc};
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use xtask::daemon::Optail;
use xtask::servers::{ClusterPlan, MongoClient, Mongod, ReplicaSet, ReplicaSetPlan};
use xtask::workload::order;

use super::race::{Sample, race};

const CACHES_IN_THE_COLLECTION: i64 = 10;
const DOCUMENT_BYTES: i64 = 510;
const EVICTION_INTERVAL: Duration = Duration::from_millis(200);
/// A scan that takes longer is stopped, and its rate is that of this time.
const LONGEST_SCAN: Duration = Duration::from_secs(20);

pub fn run(optail: &Optail, documents: i64) -> Result<()> {
    println!("Random ids:");
    let replica_set = ReplicaSetPlan { cache_gigabytes: 6.0, ..ReplicaSetPlan::of(1) }.start()?;
    load(&replica_set, documents)?;
    race_scans(
        &optail.clone().with(&["--uri", &replica_set.uri()]),
        std::slice::from_ref(&replica_set),
        documents,
    )?;
    drop(replica_set);

    println!("Random ids and a hashed shard key, on two shards:");
    let cluster = ClusterPlan { cache_gigabytes: 3.0, ..ClusterPlan::of(2) }.start()?;
    cluster.shard("shop.orders", doc! { "_id": "hashed" })?;
    load(&cluster, documents)?;
    race_scans(&optail.clone().with(&["--uri", &cluster.uri()]), &cluster.shards, documents)
}

fn race_scans(optail: &Optail, shards: &[ReplicaSet], documents: i64) -> Result<()> {
    let members = Vec::from_iter(shards.iter().map(|shard| &shard.members[0]));
    let cache_bytes = documents * DOCUMENT_BYTES / CACHES_IN_THE_COLLECTION / i64::try_from(members.len())?;
    for member in &members {
        // Loading with so small a cache would take many times as long.
        member.admin(doc! { "fsync": 1 })?;
        member.admin(
            doc! { "setParameter": 1, "wiredTigerEngineRuntimeConfig": format!("cache_size={cache_bytes}") },
        )?;
    }
    let scan = |scan| while_evicting(&members, || timed_snapshot(optail, scan, documents));
    let rows = race(&[], [("natural", &|_| scan("natural")), ("ranges", &|_| scan("ranges"))])?;
    for row in rows {
        println!(
            "{}: at this rate a billion documents take {:.1} hours",
            row.name,
            1e9 / row.per_second.median / 3600.0
        );
    }
    Ok(())
}

fn timed_snapshot(optail: &Optail, scan: &str, documents: i64) -> Result<Sample> {
    let flags = ["--from", "snapshot", "--until", "now", "--snapshot-scan", scan];
    let (started, mut run) = (Instant::now(), optail.on_another_host()?.spawn_into(Stdio::piped(), &flags)?);
    let mut output = BufReader::with_capacity(1 << 20, run.process.take_stdout().context("stdout is piped")?);
    let mut events = 0;
    while started.elapsed() < LONGEST_SCAN {
        if output.skip_until(b'\n')? == 0 {
            ensure!(events == documents, "the snapshot gave {events} documents:\n{}", run.log()?);
            break;
        }
        events += 1;
    }
    Ok(Sample { events, seconds: started.elapsed().as_secs_f64(), usage: None })
}

fn while_evicting<T>(members: &[&Mongod], work: impl FnOnce() -> Result<T>) -> Result<T> {
    let mut files = Vec::new();
    for member in members {
        let tables = fs::read_dir(member.directory())?.flatten().map(|it| it.path());
        files.extend(tables.filter(|it| it.extension().is_some_and(|it| it == "wt")).flat_map(File::open));
    }
    let evict =
        || files.iter().try_for_each(|it| posix_fadvise(it, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED));
    evict()?;
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) && evict().is_ok() {
                std::thread::sleep(EVICTION_INTERVAL);
            }
        });
        let outcome = work();
        is_done.store(true, Ordering::Relaxed);
        outcome
    })
}

fn load(mongo: &MongoClient, documents: i64) -> Result<()> {
    const BATCH: i64 = 1000;
    eprintln!("loading {documents} documents");
    let mut rng = StdRng::seed_from_u64(1);
    for first in (0..documents).step_by(BATCH as usize) {
        let orders = Vec::from_iter((first..first + BATCH).map(|number| {
            let mut order = order(&mut rng, number);
            order.insert(
                "_id",
                Binary { subtype: BinarySubtype::Uuid, bytes: rng.random::<[u8; 16]>().into() },
            );
            order
        }));
        let insert =
            doc! { "insert": "orders", "documents": orders, "ordered": false, "writeConcern": { "w": 1 } };
        mongo.command("shop", insert)?;
    }
    mongo.mark().map(drop)
}
