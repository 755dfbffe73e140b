//! Real sharded clusters: speed, delay and memory.

use anyhow::Result;
use bson::doc;
use xtask::daemon::Optail;
use xtask::servers::ClusterPlan;

use super::backlog::Backlog;
use super::delay::{GENTLE_PACE, Probes};
use super::race::race;
use super::raw_reads::{self, FULL_BATCHES, SMALL_BATCHES};
use super::report::Report;
use super::snapshot;

const WRITES: u32 = 1000;

pub fn run(optail: &Optail, changes: i64, report: &mut Report) -> Result<()> {
    beside_the_change_stream(optail, changes, report)?;
    with_a_shard_idle(optail, report)?;
    on_many_shards(optail, changes, report)
}

fn beside_the_change_stream(optail: &Optail, changes: i64, report: &mut Report) -> Result<()> {
    let cluster = ClusterPlan { cache_gigabytes: 3.0, ..ClusterPlan::of(2) }.start()?;
    let backlog = Backlog::load_sharded(&cluster, changes)?;
    let change_stream =
        |size| raw_reads::change_stream(&cluster.router.address(), backlog.last_quarter(), size);
    let [small_batches, full_batches, stdout] = race(
        &[],
        [
            ("mongos's raw change stream, small batches", &|_| change_stream(SMALL_BATCHES)),
            ("mongos's raw change stream, full batches", &|_| change_stream(FULL_BATCHES)),
            ("optail to stdout, from two shards", &|round| {
                backlog.deliver(optail, round, &["--uri", &cluster.uri()])
            }),
        ],
    )?;
    let stream = small_batches.or_if_faster(full_batches);
    report.at_least("two shards against the faster change stream", stdout.times(&stream), 4.0);

    let documents = backlog.changes / 2;
    let snapshot = |round, scan| {
        snapshot::take(optail, round, documents, &["--uri", &cluster.uri(), "--snapshot-scan", scan])
    };
    race(
        &[],
        [
            ("a snapshot of two shards, by hashed ranges", &|round| snapshot(round, "ranges")),
            ("and in natural order", &|round| snapshot(round, "natural")),
        ],
    )?;
    Ok(())
}

fn with_a_shard_idle(optail: &Optail, report: &mut Report) -> Result<()> {
    let cluster = ClusterPlan { members: 3, ..ClusterPlan::of(2) }.start()?;
    cluster.shard_by_ranges("shop.orders", doc! { "k": 1 }, &[doc! { "k": 0 }])?;
    for (filter, how) in [("*", "all"), ("shop", "one database")] {
        let probes = Probes::new(cluster.client.clone(), doc! { "k": -1 });
        let mut run =
            probes.spawn(&optail.on_another_host()?, &["--uri", &cluster.uri(), "--include", filter])?;
        run.wait_until_streaming()?;
        let delays = probes.delays(WRITES, GENTLE_PACE)?;
        println!("median delay in ms with one shard idle, watching {how}: {:.0}", delays.percentile(50));
        report.at_most("and its 99th percentile", delays.percentile(99), 500.0);
    }
    Ok(())
}

fn on_many_shards(optail: &Optail, changes: i64, report: &mut Report) -> Result<()> {
    let cluster = ClusterPlan { cache_gigabytes: 1.0, ..ClusterPlan::of(12) }.start()?;
    let backlog = Backlog::load_sharded(&cluster, changes)?;
    let deliver = |round| backlog.deliver(optail, round, &["--uri", &cluster.uri()]);
    let [stdout] = race(&[], [("optail to stdout, from twelve shards", &deliver)])?;
    report.at_most("twelve shards, peak RSS in MB", stdout.megabytes.high, 150.0);
    Ok(())
}
