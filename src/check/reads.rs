//! What the settings need besides the oplog: pre-images, documents to look up, and collections to snapshot or sweep.

use std::collections::BTreeMap;

use bson::Document;
use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};

use super::Report;
use super::members::MongoDb;
use super::report::{counted, listed};
use super::timeout::with_timeout;
use crate::code::Code;
use crate::config::{FullDocument, OnHistoryLost, OnMissingImage, Settings, Start};
use crate::event::{Collection, Namespace, Pattern};
use crate::failure::{Failure, Result};
use crate::mongo::{Inventory, Shard};
use crate::route::Plan;
use crate::snapshot::list_uncommitted;
use crate::state::{Checkpoint, CollectionSelector, Resumption, ScanChoice};

const FINDS_AT_ONCE: usize = 16;

pub async fn examine(
    settings: &Settings,
    mongodb: &MongoDb,
    inventory: Option<&Inventory>,
    checkpoint: &Checkpoint,
    report: &mut Report,
) {
    let has_tried_snapshot = examine_snapshots(settings, mongodb, checkpoint, report).await;
    if settings.needs_pre_images() {
        // A change stream sends them with its events.
        let finds = data_shards(mongodb)
            .filter(|_| mongodb.deployment.reads_oplog())
            .map(|shard| try_find_on(shard, "config.system.preimages"));
        if report.require(try_join_all(finds).await).is_some_and(|tried| !tried.is_empty()) {
            report.ok("this account may read pre-images");
        }
        inventory.into_iter().for_each(|inventory| examine_pre_images(settings, inventory, report));
    }
    let Some(inventory) = inventory else { return };
    let try_finds =
        |operation| with_timeout("trying lookups", try_lookups(settings, mongodb, inventory, operation));
    if settings.looks_up_updates() {
        if report.require(try_finds("update").await).is_some_and(|tried| tried > 0) {
            report.ok("this account may look up documents, for --full-document lookup or a rule's where");
        }
    } else if !has_tried_snapshot {
        // A stream can start without it, and stops at the first rename or sweep that needs it.
        let try_all = async {
            let tried = try_finds("insert").await?;
            with_timeout("trying listings", try_listings(settings, mongodb, inventory)).await.map(|()| tried)
        };
        match try_all.await {
            Ok(0) => {}
            Ok(_) => {
                report.ok("this account may read the documents, for a sweep or the snapshot after a rename")
            }
            Err(Failure { code, cause, fix, .. }) => report.warn(
                code,
                &format!("a sweep, or the snapshot after a rename, would fail: {cause}"),
                &fix,
            ),
        }
    }
}

fn data_shards(mongodb: &MongoDb) -> impl Iterator<Item = &Shard> {
    mongodb.topology.shards.iter().filter(|shard| !shard.is_config())
}

/// Returns false if the settings and the checkpoint call for no snapshot, or for one of no collection.
async fn examine_snapshots(
    settings: &Settings,
    mongodb: &MongoDb,
    checkpoint: &Checkpoint,
    report: &mut Report,
) -> bool {
    let filter = &settings.decoder.filter;
    let mut snapshots = match checkpoint.resumption() {
        Resumption::Unset => settings.from.unwrap_or(Start::Now).snapshots(),
        _ => checkpoint.snapshots.clone(),
    };
    snapshots.watch(filter);
    // `run` abandons the snapshot of a collection whose inserts it does not publish.
    let is_published = |it: Namespace<'_>| filter.watches(it) && settings.rules.plan(it).keeps("insert");
    while let Some(name) = snapshots.next_job().and_then(|job| job.selector.name()).map(str::to_owned)
        && !is_published(Namespace::parse(name.as_bytes()))
    {
        snapshots.note_drop(&name);
    }
    let is_due = snapshots.is_busy();
    let wanted = match (snapshots.next_job(), snapshots.running().first()) {
        (Some(job), _) => job.selector.clone(),
        (None, Some(running)) => CollectionSelector::Named(running.name.clone()),
        (None, None) if settings.on_history_lost == OnHistoryLost::Snapshot => CollectionSelector::All,
        (None, None) => return false,
    };
    let try_collections = async {
        let mut collections = list_uncommitted(&mongodb.topology, filter, &wanted).await?;
        collections.retain(Collection::holds_documents);
        if settings.snapshot.scan == ScanChoice::Natural && mongodb.topology.is_cluster() {
            let one_in_each_database =
                BTreeMap::from_iter(collections.iter().map(|it| (it.namespace().db, &it.name)));
            for name in one_in_each_database.into_values() {
                try_join_all(data_shards(mongodb).map(|shard| try_find_on(shard, name))).await?;
            }
        }
        Ok(collections.len())
    };
    match with_timeout("trying the snapshot's collections", try_collections).await {
        Ok(0) => return false,
        Ok(count) => report.ok(&format!("a snapshot can list and read its {}", counted(count, "collection"))),
        Err(failure) if is_due || failure.is_transient() => report.fail(failure),
        Err(Failure { code, cause, fix, .. }) => {
            report.warn(code, &format!("--on-history-lost snapshot would fail: {cause}"), &fix)
        }
    }
    true
}

/// Collections that need pre-images for `partition-by` are left to [`check_rules`](crate::daemon::check_rules).
fn examine_pre_images(settings: &Settings, inventory: &Inventory, report: &mut Report) {
    let images = settings.images;
    let needs_them = |plan: Plan| {
        (images.before && ["update", "replace", "delete"].iter().any(|operation| plan.keeps(operation)))
            || (images.full_document == FullDocument::Exact && plan.keeps("update"))
    };
    let (keeping, lacking): (Vec<_>, Vec<_>) = inventory
        .watched(&settings.decoder.filter)
        .filter(|collection| needs_them(settings.rules.plan(collection.namespace())))
        .partition(|collection| collection.keeps_pre_images);
    let names = |collections: &[&Collection]| listed(&Vec::from_iter(collections.iter().map(|it| &it.name)));
    if !keeping.is_empty() {
        report.ok(&format!("pre-images are kept for {}", names(&keeping)));
    }
    if lacking.is_empty() {
        return;
    }
    let stops = images.on_missing == OnMissingImage::Stop;
    let (effect, other_way) = match stops {
        true => (
            "the stream would stop at the first change that needs one",
            ", or run with --on-missing-image omit",
        ),
        false => ("their events would go without", ""),
    };
    let failure = Failure::fatal(
        Code::PreImagesDisabled,
        format!("no pre-images are kept for {}, so {effect}", names(&lacking)),
        format!("turn on changeStreamPreAndPostImages with collMod (MongoDB 6.0 or later){other_way}"),
    );
    report.fail_if(stops, failure);
}

/// Tries the collections whose events include this `operation`, and returns how many those are.
async fn try_lookups(
    settings: &Settings,
    mongodb: &MongoDb,
    inventory: &Inventory,
    operation: &str,
) -> Result<usize> {
    let filter = &settings.decoder.filter;
    let has_operation =
        |collection: &&Collection| settings.rules.plan(collection.namespace()).keeps(operation);
    let mut names =
        Vec::from_iter(inventory.watched(filter).filter(has_operation).map(|it| it.name.as_str()));
    // Where nothing can be listed, a pattern stands in as a name. One with a `*` needs `find` on the whole
    // database, which is too much to ask of an account that has it on some collections.
    let patterns_as_names = filter.include.iter().filter(|pattern| {
        pattern.database().is_some_and(|database| {
            let asks_too_much = pattern.as_str().contains('*') && inventory.has_privileges_in(database);
            let may_be_a_list = pattern.as_str().contains(',');
            !inventory.covers(Some(pattern)) && !asks_too_much && !may_be_a_list
        })
    });
    names.extend(patterns_as_names.map(|pattern| pattern.as_str()));
    let default_server = mongodb.deployment.default_server().await?;
    let finds = stream::iter(&names).map(|name| default_server.try_find(name));
    finds.buffered(FINDS_AT_ONCE).try_collect::<()>().await?;
    Ok(names.len())
}

/// An account that may read single collections need not be allowed to list them.
async fn try_listings(settings: &Settings, mongodb: &MongoDb, inventory: &Inventory) -> Result<()> {
    let unlisted = settings.decoder.filter.include.iter().filter(|&it| !inventory.covers(Some(it)));
    for database in unlisted.filter_map(Pattern::database).filter(|it| inventory.has_privileges_in(it)) {
        mongodb.deployment.default_server().await?.collections(database, Document::new()).await?;
    }
    Ok(())
}

async fn try_find_on(shard: &Shard, name: &str) -> Result<()> {
    let find = async { shard.replica_set.primary_preferred().await?.try_find(name).await };
    find.await.map_err(|failure| shard.explain(failure))
}
