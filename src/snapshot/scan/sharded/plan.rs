//! Decides how a sharded collection is scanned.

use bson::{RawDocumentBuf, doc};
use futures_util::TryStreamExt;
use futures_util::future::try_join_all;
use mongodb::Client;

use super::keys::{is_descending, is_hashed};
use super::routing::Routing;
use crate::code::Code;
use crate::event::Namespace;
use crate::failure::Failure;
use crate::mongo::{Mongos, UNAUTHORIZED, refused};
use crate::raw::{Document, Value};
use crate::snapshot::collections::{ScanError, ScanOptions, ScanPlan};
use crate::snapshot::scan::natural::plan_natural;
use crate::snapshot::scan::scanner::{ServerScanner, Target};
use crate::state::{Key, Layout, Natural, Scan, ScanChoice, Sharded, Sharding};

/// `None` if the collection is not sharded and needs an ordinary scan. `count` is the approximate number of its
/// documents.
pub async fn plan_sharded(
    scanner: &ServerScanner,
    router: &Mongos,
    target: Target<'_>,
    options: &ScanOptions,
    count: u64,
) -> Result<Option<ScanPlan>, ScanError> {
    let routing = Routing::new(scanner, router, target);
    let Some(sharding) = routing.sharding().await? else {
        return Ok((!routing.is_wanted().await?).then(|| ScanPlan {
            scan: Scan::of_nothing(),
            expected: 0,
            document_bytes: None,
        }));
    };
    let (index, is_clustered) = index_on(scanner, target, &sharding).await?;
    let (mut owners, unmoved) = routing.owners(&sharding).await?;
    let among = owners.len() as u64;
    owners.retain(|owner| routing.task_shard.is_none_or(|task_shard| task_shard == owner));
    let bounds = routing.even_bounds(&sharding, options.ranges.max(owners.len())).await?;
    let expected = (count * owners.len() as u64).checked_div(among).unwrap_or(0);

    let shards = Some(&scanner.shards).filter(|_| options.choice == ScanChoice::Natural && !is_clustered);
    let direct = match shards {
        Some(shards) => {
            try_join_all(owners.into_iter().map(|name| plan_direct(target, name, shards))).await?
        }
        None => Vec::new(),
    };
    let layout = Layout { sharding, index, unmoved: shards.map(|_| unmoved), since: None };
    Ok(Some(ScanPlan {
        scan: Scan::Sharded(Sharded::new(layout, direct, &bounds)),
        expected,
        document_bytes: None,
    }))
}

async fn plan_direct(
    target: Target<'_>,
    name: String,
    shards: &[(String, ServerScanner)],
) -> Result<(String, Natural), ScanError> {
    let scanner = shards.iter().find(|(shard, _)| *shard == name).map(|(_, scanner)| scanner);
    let absent = || {
        Failure::transient(
            Code::NoEligibleMember,
            format!("no member of shard {name:?} can be read"),
            "bring one back",
        )
    };
    let (scanner, process) = scanner.and_then(|it| Some((it, it.process?))).ok_or_else(absent)?;
    Ok((name, plan_natural(scanner, target, process.to_hex()).await?))
}

/// Returns the shortest index that has every document in the order of the shard key, and whether the collection is
/// clustered. A clustered collection has no record ids to scan by.
async fn index_on(
    scanner: &ServerScanner,
    target: Target<'_>,
    sharding: &Sharding,
) -> Result<(Key, bool), ScanError> {
    scanner.describe(target).await?;
    let (database, command) = (target.database().to_owned(), doc! { "listIndexes": target.collection() });
    let list = async move |client: Client| {
        let listed = async {
            client.database(&database).run_cursor_command(command).await?.with_type().try_collect().await
        };
        refused::<Vec<RawDocumentBuf>>(listed.await, &[UNAUTHORIZED])
    };
    let namespace = Namespace::parse(target.name.as_bytes());
    let indexes = scanner.server.call(10 * scanner.server.timeout(), list).await?.map_err(|_| {
        Failure::denied(
            Code::MongodbUnauthorized,
            format!(
                "the mongos at {} does not let this account list the indexes of {namespace}",
                scanner.server.address()
            ),
            "grant it `listIndexes` there, as the role `read` does; nothing is lost",
        )
        .with_ns(namespace.full_name())
    })?;
    let usable = indexes
        .iter()
        .filter_map(|index| key_if_usable(Document::new(index.as_bytes()).ok()?, &sharding.key));
    let is_clustered = indexes.iter().any(|index| index.get_bool("clustered").unwrap_or(false));
    usable.min_by_key(|key| key.fields().count()).map(|key| (key, is_clustered)).ok_or_else(|| {
        let cause = format!("{namespace} has no index on its shard key, which a snapshot reads by");
        Failure::fatal(
            Code::SnapshotIndexMissing,
            cause,
            "create that index, or --exclude the collection; nothing is lost",
        )
        .with_ns(namespace.full_name())
        .into()
    })
}

fn key_if_usable(index: Document<'_>, shard_key: &Key) -> Option<Key> {
    let key = Key(index.at(b"key")?.as_document()?.into());
    let kinds = |key: &'_ Key| {
        Vec::from_iter(key.fields().map(|(name, how)| (name.to_vec(), is_hashed(how), is_descending(how))))
    };
    let is_partial =
        ["sparse", "hidden"].iter().any(|flag| index.at(flag.as_bytes()).is_some_and(Value::is_true))
            || index.at(b"partialFilterExpression").is_some();
    let is_collated = index.at(b"collation.locale").is_some_and(|locale| locale.as_text() != Some(b"simple"));
    (kinds(&key).starts_with(&kinds(shard_key)) && !is_partial && !is_collated).then_some(key)
}
