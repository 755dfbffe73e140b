//! Real sharded clusters: speed, delay and memory.

use anyhow::Result;
use bson::doc;
use xtask::daemon::Optail;
use xtask::servers::ClusterPlan;

use super::Targets;
use super::backlog::Backlog;
use super::delay::Arrivals;
use super::race::{Sample, race};

const WRITES: usize = 1000;

pub fn run(optail: &Optail, thousands: i64, targets: &mut Targets) -> Result<()> {
    beside_the_change_stream(optail, thousands, targets)?;
    with_a_shard_idle(optail, targets)?;
    on_many_shards(optail, thousands, targets)
}

fn beside_the_change_stream(optail: &Optail, thousands: i64, targets: &mut Targets) -> Result<()> {
    let cluster = ClusterPlan { cache_gigabytes: 3.0, ..ClusterPlan::of(2) }.start()?;
    let backlog = Backlog::load_sharded(&cluster, thousands)?;
    let change_stream = |batch_size| Sample::of(|| backlog.read_change_stream(&cluster, batch_size));
    let [small_batches, full_batches, stdout] = race(
        backlog.changes,
        [
            ("mongos's raw change stream, 4,096 events a batch", &|_| change_stream(4096)),
            ("mongos's raw change stream, 16 MB a batch", &|_| change_stream(1 << 30)),
            ("optail to stdout, from two shards", &|_| {
                Sample::of_run(&backlog.reader(optail)?, &["--uri", &cluster.uri()], backlog.changes)
            }),
        ],
    )?;
    let raw = small_batches.per_second.max(full_batches.per_second);
    targets.at_least("two shards against the faster change stream", stdout.per_second / raw, 4.0);

    let documents = backlog.changes / 2;
    let copy = |scan| {
        let flags =
            ["--uri", &cluster.uri(), "--from", "snapshot", "--until", "now", "--snapshot-scan", scan];
        Sample::of_run(&optail.on_another_host()?, &flags, documents)
    };
    race(
        documents,
        [
            ("a snapshot of two shards, by hashed ranges", &|_| copy("ranges")),
            ("and in natural order", &|_| copy("natural")),
        ],
    )?;
    Ok(())
}

fn with_a_shard_idle(optail: &Optail, targets: &mut Targets) -> Result<()> {
    let cluster = ClusterPlan { members: 3, ..ClusterPlan::of(2) }.start()?;
    cluster.shard_by_ranges("shop.orders", doc! { "k": 1 }, &[doc! { "k": 0 }])?;
    for (filter, how) in [("*", "all"), ("shop", "one database")] {
        let arrivals = Arrivals::of(optail, &["--uri", &cluster.uri(), "--include", filter])?;
        let delays = arrivals.delays(&cluster.client, WRITES, &doc! { "k": -1 })?;
        println!("median delay in ms with one shard idle, watching {how}: {:.0}", delays[WRITES / 2]);
        targets.at_most("and its 99th percentile", delays[WRITES * 99 / 100], 500.0);
    }
    Ok(())
}

fn on_many_shards(optail: &Optail, thousands: i64, targets: &mut Targets) -> Result<()> {
    let cluster = ClusterPlan { cache_gigabytes: 1.0, ..ClusterPlan::of(12) }.start()?;
    let backlog = Backlog::load_sharded(&cluster, thousands)?;
    let deliver = |_| Sample::of_run(&backlog.reader(optail)?, &["--uri", &cluster.uri()], backlog.changes);
    let [stdout] = race(backlog.changes, [("optail to stdout, from twelve shards", &deliver)])?;
    targets.at_most("twelve shards, peak RSS in MB", stdout.megabytes, 150.0);
    Ok(())
}
