//! Work whose time goes by the number of collections, and not by the number of documents.

use anyhow::{Result, ensure};
use bson::doc;
use rand::SeedableRng;
use rand::rngs::StdRng;
use xtask::daemon::{Optail, time_flag};
use xtask::servers::{ReplicaSet, ReplicaSetPlan};
use xtask::workload::order;

use super::distance::FarMember;
use super::race::{Sample, race};
use super::report::Report;
use super::snapshot;
use super::topics::Topics;

const NEW_TOPICS: i64 = 500;
const SECONDS_FOR_NEW_TOPICS: f64 = 7.2;
const SMALL_COLLECTIONS: i64 = 100;
const SECONDS_FOR_SMALL_COLLECTIONS: f64 = 2.2;
const DOCUMENTS_EACH: i64 = 20;

pub fn run(optail: &Optail, report: &mut Report) -> Result<()> {
    let (replica_set, topics) = (ReplicaSetPlan::of(1).start()?, Topics::start()?);
    fill(&replica_set, "shop", SMALL_COLLECTIONS)?;
    let from = time_flag(replica_set.mark()?);
    fill(&replica_set, "tenants", NEW_TOPICS)?;
    let (until, far) = (time_flag(replica_set.mark()?), FarMember::of(&replica_set)?);

    let to_new_topics = || {
        let name = topics.unused_name();
        let stream = ["--uri", &replica_set.uri(), "--kafka", &topics.broker.address(), "--name", &name];
        let optail = optail.on_another_host()?.with(&stream);
        let sample =
            Sample::of_run(&optail, 1, &["--from", &from, "--until", &until], NEW_TOPICS * DOCUMENTS_EACH)?;
        let created = topics.broker.topics()?.into_iter().filter(|it| it.0.starts_with(&format!("{name}.")));
        ensure!(i64::try_from(created.count())? == NEW_TOPICS, "{name} lacks topics");
        Ok(Sample { events: NEW_TOPICS, ..sample })
    };
    let snapshot_from_afar = |round| {
        let sample =
            snapshot::take(optail, round, SMALL_COLLECTIONS * DOCUMENTS_EACH, &["--uri", &far.uri()])?;
        Ok(Sample { events: SMALL_COLLECTIONS, ..sample })
    };
    let [new_topics, collections] =
        race(&[], [("New topics", &|_| to_new_topics()), ("Small collections, far", &snapshot_from_afar)])?;
    let seconds = NEW_TOPICS as f64 / new_topics.per_second.median;
    report.at_most(&format!("seconds for {NEW_TOPICS} new topics"), seconds, SECONDS_FOR_NEW_TOPICS);
    let seconds = SMALL_COLLECTIONS as f64 / collections.per_second.median;
    let what = format!("seconds for a snapshot of {SMALL_COLLECTIONS} small collections, far");
    report.at_most(&what, seconds, SECONDS_FOR_SMALL_COLLECTIONS);
    Ok(())
}

/// One collection after another, as a restore or a new tenant's setup writes them.
fn fill(replica_set: &ReplicaSet, database: &str, collections: i64) -> Result<()> {
    let mut rng = StdRng::seed_from_u64(1);
    for number in 0..collections {
        let orders = Vec::from_iter((0..DOCUMENTS_EACH).map(|id| order(&mut rng, id)));
        replica_set.command(database, doc! { "insert": format!("orders{number}"), "documents": orders })?;
    }
    Ok(())
}
