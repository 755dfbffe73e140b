//! Holds the rules against the collections and topics that exist, before any event is read.

use std::collections::BTreeSet;
use std::sync::Arc;

use tracing::warn;

use super::blocking;
use crate::config::{Format, PoolMode, Settings};
use crate::event::Namespace;
use crate::failure::{Failure, Result};
use crate::route::Spread;
use crate::sink::Output;
use crate::source::{Collection, Deployment};

/// What the account may not list is left to the checks at its first change.
pub async fn check_rules(settings: &Settings, deployment: &Deployment, output: &Output) -> Result<()> {
    if !settings
        .rules
        .list
        .iter()
        .any(|rule| rule.redacts() || matches!(rule.spread, Some(Spread::ByField(_))))
    {
        return Ok(());
    }
    let mut collections = deployment.visible_collections().await?;
    collections.retain(|it| it.holds_documents() && settings.decoder.filter.watches(it.namespace()));
    warn_of_idle_redaction(settings, &collections);
    collections.iter().try_for_each(|collection| check_partition_field(settings, collection))?;

    let Output::Kafka(kafka) = output else { return Ok(()) };
    let topic_by_field = |collection: &Collection| {
        let plan = settings.rules.plan(collection.namespace());
        matches!(plan.spread, Spread::ByField(_))
            .then(|| settings.topics.topic(collection.namespace(), plan.topic.as_ref()))
    };
    let (kafka, topics) =
        (Arc::clone(kafka), BTreeSet::from_iter(collections.iter().filter_map(topic_by_field)));
    blocking(move || kafka.check_partitioned_alike(topics)).await
}

/// Which record key is right then depends on the consumers, so it is not left to a default.
pub async fn check_key(settings: &Settings, deployment: &Deployment) -> Result<()> {
    let must_choose = settings.pool_mode() == PoolMode::Shards && !settings.key_is_chosen;
    let Some(router) = deployment.router().filter(|_| must_choose) else { return Ok(()) };
    let names = router.sharded_beyond_id().await?;
    let mut namespaces = names.iter().map(|name| Namespace::parse(name.as_bytes()));
    let Some(namespace) = namespaces.find(|&it| settings.decoder.filter.watches(it)) else { return Ok(()) };
    let separate_keys = match settings.format {
        Format::ChangeEvent => "give --key document-key, so that the two have different record keys; or ",
        Format::Debezium => "",
    };
    Err(Failure::usage(
        format!(
            "--pool shards needs a --key, as {namespace} is not sharded by _id alone: a change of shard key can be a \
             delete on one shard and an insert on another, and this mode may publish those in either order"
        ),
        format!(
            "{separate_keys}give --key id, if shard keys never change; or use --pool standby, which keeps them in order"
        ),
    ))
}

/// A misspelt name would leave in what the rule was meant to take out.
fn warn_of_idle_redaction(settings: &Settings, collections: &[Collection]) {
    for rule in settings.rules.list.iter().filter(|rule| rule.redacts() && !collections.is_empty()) {
        if !collections.iter().any(|collection| rule.collections.matches(collection.namespace())) {
            warn!(
                "the rule for {:?} matches no watched collection that exists, so it hides nothing yet; write db.coll",
                rule.collections.as_str()
            );
        }
    }
}

/// An update or a delete shows the field only in its pre-image, and would stop the stream without one.
fn check_partition_field(settings: &Settings, collection: &Collection) -> Result<()> {
    let namespace = collection.namespace();
    match settings.rules.plan(namespace).partition_field_in_images() {
        Some(field) if !collection.keeps_pre_images => Err(Failure::usage(
            format!(
                "{namespace} cannot be partitioned by {field}: its updates and deletes do not carry that field, and \
                 it keeps no pre-images"
            ),
            "turn on changeStreamPreAndPostImages with collMod (MongoDB 6.0 or later), partition by a field in _id, or \
             keep only inserts with operations = [\"insert\"]",
        )),
        _ => Ok(()),
    }
}
