//! How fast a collection is copied, and how that grows with its size.

use anyhow::{Result, ensure};
use bson::doc;
use futures_util::TryStreamExt;
use rand::SeedableRng;
use rand::rngs::StdRng;
use xtask::Wait;
use xtask::daemon::Optail;
use xtask::servers::{ReplicaSet, SetPlan};
use xtask::workload::order;

use super::Targets;
use super::race::{Sample, race};

const TARGET_MEGABYTES: f64 = 150.0;
/// What is allowed for noise, where a figure should not grow.
const LEEWAY: f64 = 1.25;

pub fn run(optail: &Optail, thousands: i64, targets: &mut Targets) -> Result<()> {
    let set = SetPlan { cache_gigabytes: 8.0, ..SetPlan::of(1) }.start()?;
    let optail = optail.clone().with(&["--uri", &set.uri(), "--from", "snapshot", "--until", "now"]);
    let mut rng = StdRng::seed_from_u64(1);
    let (mut loaded, mut rows) = (0, Vec::new());
    for documents in [thousands * 500, thousands * 5000] {
        eprintln!("loading {documents} documents");
        for first in (loaded..documents).step_by(500) {
            let orders: Vec<_> = (first..first + 500).map(|id| order(&mut rng, id)).collect();
            set.command(
                "shop",
                doc! { "insert": "orders", "documents": orders, "writeConcern": { "w": 1 } },
            )?;
        }
        loaded = documents;
        set.mark()?;
        set.admin(doc! { "fsync": 1 })?;

        println!("{documents} documents:");
        let copy = |scan| Sample::of_run(&optail.on_another_host()?, &["--snapshot-scan", scan], documents);
        let [small_batches, full_batches, auto, natural, ranges] = race(
            documents,
            [
                ("raw scan, 4,096 documents a batch", &|_| Sample::of(|| scan_raw(&set, 4096, documents))),
                ("raw scan, 16 MB a batch", &|_| Sample::of(|| scan_raw(&set, 1 << 30, documents))),
                ("snapshot to stdout", &|_| copy("auto")),
                ("snapshot to stdout, in natural order", &|_| copy("natural")),
                ("snapshot to stdout, by ranges", &|_| copy("ranges")),
            ],
        )?;
        let raw = small_batches.per_second.max(full_batches.per_second);
        targets.at_least("a snapshot against the faster raw scan", auto.per_second / raw, 0.5);
        targets.at_most(
            "a snapshot's peak RSS in MB",
            natural.megabytes.max(ranges.megabytes),
            TARGET_MEGABYTES,
        );
        rows.push(auto);
    }
    targets.at_most(
        "time a document, at ten times the size",
        rows[0].per_second / rows[1].per_second,
        LEEWAY,
    );
    targets.at_most("peak RSS, at ten times the size", rows[1].megabytes / rows[0].megabytes, LEEWAY);
    Ok(())
}

/// One cursor in natural order, whose documents are counted and not decoded.
fn scan_raw(set: &ReplicaSet, batch_size: u32, expected: i64) -> Result<()> {
    let find = doc! { "find": "orders", "hint": { "$natural": 1 } };
    let scan = async {
        let mut batches =
            set.client.database("shop").run_cursor_command(find).batch_size(batch_size).batch().await?;
        let mut documents = 0;
        while let Some(batch) = batches.try_next().await? {
            documents += batch.doc_slices()?.iter_elements().count();
        }
        anyhow::Ok(i64::try_from(documents)?)
    };
    let documents = scan.wait()?;
    ensure!(documents == expected, "the collection has {documents} documents");
    Ok(())
}
