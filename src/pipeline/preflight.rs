//! Holds the rules and exclusions against the collections and topics that exist, before any event is read.

use std::collections::BTreeSet;
use std::sync::Arc;

use tracing::warn;

use super::blocking;
use crate::config::{Format, PoolMode, Settings};
use crate::event::{Filter, Namespace, Pattern};
use crate::failure::{Failure, Result};
use crate::route::{Plan, Rule, Spread, nearly_matches};
use crate::sink::Output;
use crate::source::{Collection, Deployment};

/// A listing that fails is a failure here. What the account may not list, and what is created later, meets the same
/// checks at its first change.
pub async fn check_rules(settings: &Settings, deployment: &Deployment, output: &Output) -> Result<()> {
    let (rules, filter) = (&settings.rules, &settings.decoder.filter);
    let names_fields = |rule: &Rule| rule.redacts() || matches!(rule.spread, Some(Spread::ByField(_)));
    if filter.exclude.is_empty() && !rules.list.iter().any(names_fields) {
        return Ok(());
    }
    let inventory = deployment.inventory(filter).await?;
    let collections = Vec::from_iter(inventory.watched(filter));
    for namespace in collections.iter().map(|it| it.namespace()) {
        rules.misspelt_for(namespace).map_or(Ok(()), |pattern| Err(misspelt_rule(pattern, namespace)))?;
    }
    check_exclusions(settings, deployment, &collections).await?;
    warn_of_idle_redaction(settings, &collections);
    collections.iter().try_for_each(|collection| check_partition_field(settings, collection))?;

    let Output::Kafka(kafka) = output else { return Ok(()) };
    let topic_by_field = |collection: &&Collection| {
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

/// An exclusion often stands for what does not exist, so only one that nearly names a watched collection is doubted.
async fn check_exclusions(
    settings: &Settings,
    deployment: &Deployment,
    watched: &[&Collection],
) -> Result<()> {
    let (rules, filter) = (&settings.rules.list, &settings.decoder.filter);
    let is_named = |collection: &Collection| {
        let mut patterns = filter.include.iter().chain(rules.iter().map(|rule| &rule.collections));
        patterns.any(|pattern| pattern.as_str() == collection.name)
    };
    for pattern in filter.exclude.iter().filter(|pattern| !pattern.is_internal()) {
        let mut near = watched.iter().filter(|it| nearly_matches(pattern, it.namespace()));
        let Some(meant) = near.find(|it| !is_named(it)) else { continue };
        let excluded = Filter { include: vec![pattern.clone()], exclude: Vec::new() };
        if deployment.inventory(&excluded).await?.rules_out(pattern) {
            let meant = meant.namespace();
            return Err(Failure::usage(
                format!(
                    "--exclude {:?} matches nothing that exists, and {meant} would be published",
                    pattern.as_str()
                ),
                format!(
                    "did you mean {meant}? If not, remove that exclusion, or add a [[rule]] with collection = {meant}"
                ),
            ));
        }
    }
    Ok(())
}

/// A misspelt name would leave in what the rule was meant to take out.
fn warn_of_idle_redaction(settings: &Settings, collections: &[&Collection]) {
    for rule in settings.rules.list.iter().filter(|rule| rule.redacts() && !collections.is_empty()) {
        if !collections.iter().any(|collection| rule.collections.matches(collection.namespace())) {
            warn!(
                "the rule for {:?} matches no watched collection that exists, so it hides nothing yet; write db.coll",
                rule.collections.as_str()
            );
        }
    }
}

/// For each event, as its collection may have been out of sight at start.
#[inline]
pub fn check_spelling(plan: &Plan, namespace: Namespace<'_>) -> Result<()> {
    plan.misspelt_rule.as_ref().map_or(Ok(()), |pattern| Err(misspelt_rule(pattern, namespace)))
}

fn misspelt_rule(pattern: &Pattern, namespace: Namespace<'_>) -> Failure {
    Failure::usage(
        format!(
            "the rule for {:?} hides fields, but no such collection is known, and {namespace} would be \
             published without that rule",
            pattern.as_str()
        ),
        format!(
            "did you mean {namespace}? If not, --exclude it, or publish it as it is by adding a [[rule]] with \
             nothing but collection = {namespace}"
        ),
    )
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
