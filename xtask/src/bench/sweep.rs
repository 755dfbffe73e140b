//! How fast a sweep deletes the keys of a collection that was dropped and made again, beside the snapshot that wrote them.

use anyhow::Result;
use bson::doc;
use xtask::Wait;
use xtask::daemon::Optail;
use xtask::servers::{ReplicaSet, ReplicaSetPlan};

use super::race::Sample;
use super::report::Report;
use super::snapshot::load;
use super::spread::Spread;
use super::topics::Topics;

const ROUNDS: usize = 3;
const TARGET_MEGABYTES: f64 = 200.0;

pub fn run(optail: &Optail, documents: i64, report: &mut Report) -> Result<()> {
    let replica_set = ReplicaSetPlan { cache_gigabytes: 8.0, ..ReplicaSetPlan::of(1) }.start()?;
    let topics = Topics::start()?;
    let optail =
        optail.clone().with(&["--uri", &replica_set.uri(), "--include", "shop.orders", "--until", "now"]);
    let optail = optail.with(&["--value", "document", "--full-document", "lookup", "--from", "snapshot"]);

    for (loaded, keys) in [(0, documents), (documents, 10 * documents)] {
        load(&replica_set, loaded..keys)?;
        let rounds =
            (0..ROUNDS).map(|_| round(&optail, &replica_set, &topics, keys)).collect::<Result<Vec<_>>>()?;
        let [snapshot, sweep] = [(0, "snapshot to Kafka"), (1, "sweep")].map(|(step, name)| {
            let seconds: Spread = rounds.iter().map(|round| round[step].seconds).collect();
            let megabytes: Spread = rounds.iter().filter_map(|round| round[step].megabytes()).collect();
            println!(
                "{keys} keys, {name}: {seconds:.1} s, {:.0} a second, {megabytes} MB",
                keys as f64 / seconds.median
            );
            (seconds, megabytes)
        });
        if keys > documents {
            report.at_least("a sweep against a snapshot to Kafka", snapshot.0.median / sweep.0.median, 0.5);
        }
        report.at_most("its peak RSS in MB", sweep.1.high, TARGET_MEGABYTES);
    }
    Ok(())
}

/// The collection is renamed away and back, which spares loading it for each round. One document takes its place
/// meanwhile, so that every key is really looked up.
fn round(optail: &Optail, replica_set: &ReplicaSet, topics: &Topics, keys: i64) -> Result<[Sample; 2]> {
    let rename =
        |from, to| replica_set.admin(doc! { "renameCollection": from, "to": to, "dropTarget": true });
    topics.fill(2 * keys + 1, |topic| {
        let optail = topics.aim(&optail.on_another_host()?, topic);
        let snapshot = Sample::of_run(&optail, 1, &[], keys)?;
        rename("shop.orders", "shop.aside")?;
        replica_set.collection("shop", "orders").insert_one(doc! { "_id": -1 }).wait()?;
        let sweep = Sample::of_run(&optail, 1, &[], keys + 1)?;
        rename("shop.aside", "shop.orders")?;
        Ok([snapshot, sweep])
    })
}
