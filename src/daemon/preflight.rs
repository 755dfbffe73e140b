//! Checks the rules and exclusions against the collections and topics that exist, before any event is read.

use std::collections::BTreeSet;
use std::sync::Arc;

use tracing::warn;

use crate::code::Code;
use crate::config::{SearchOutcome, Settings};
use crate::event::{Collection, Filter, Namespace, Pattern};
use crate::failure::{Failure, Result};
use crate::kafka::Brokers;
use crate::mongo::Deployment;
use crate::route::{NO_REGEX, Partitioning, Rule};
use crate::runtime::blocking;

/// Fails if the collections cannot be listed. A collection that the account may not list, or that is created later,
/// gets the same checks at its first change.
pub async fn check_rules(
    settings: &Settings,
    deployment: &Deployment,
    kafka: Option<&Arc<Brokers>>,
) -> Result<()> {
    let (rules, filter) = (&settings.rules, &settings.decoder.filter);
    check_readings(settings, deployment).await?;
    let names_fields =
        |rule: &Rule| rule.must_match() || matches!(rule.partitioning, Some(Partitioning::ByField(_)));
    if filter.exclude.is_empty() && !rules.list.iter().any(names_fields) {
        return Ok(());
    }
    let inventory = deployment.inventory(filter).await?;
    let collections = Vec::from_iter(inventory.watched(filter));
    for unconfirmed in settings.unmatched.patterns(|unconfirmed| inventory.confirms(unconfirmed)) {
        settings.unmatched.record_search(&unconfirmed, Ok(SearchOutcome::Exists));
    }
    for namespace in collections.iter().map(|it| it.namespace()) {
        for unconfirmed in settings.unmatched.patterns_near(namespace, rules) {
            let outcome = deployment.search_for(&unconfirmed).await?;
            outcome.judge(&unconfirmed, namespace)?;
            settings.unmatched.record_search(&unconfirmed, Ok(outcome));
        }
    }
    warn_of_idle_redaction(settings, &collections);
    for collection in &collections {
        check_partition_field(settings, collection)?;
        rules.plan(collection.namespace()).check_collation(collection, false)?;
    }

    let Some(kafka) = kafka else { return Ok(()) };
    let topic_by_field = |collection: &&Collection| {
        let plan = settings.rules.plan(collection.namespace());
        matches!(plan.partitioning, Partitioning::ByField(_))
            .then(|| settings.topics.topic(collection.namespace(), plan.topic.as_ref()))
    };
    let (kafka, topics) =
        (Arc::clone(kafka), BTreeSet::from_iter(collections.iter().filter_map(topic_by_field)));
    blocking(move || kafka.check_partitioned_alike(topics)).await
}

/// Refuses an `--include`, or a rule that hides nothing, that would match only as a regular expression or as a list.
/// Neither can leak data, so neither is checked again while the stream runs.
async fn check_readings(settings: &Settings, deployment: &Deployment) -> Result<()> {
    let (rules, filter) = (&settings.rules, &settings.decoder.filter);
    let unless_excluded = Filter { exclude: filter.exclude.clone(), ..Filter::default() };
    for (pattern, readings) in
        settings.selection.include_readings().filter(|(it, _)| filter.include.contains(it))
    {
        let is_missed = |it: Namespace<'_>| unless_excluded.watches(it) && !filter.watches(it);
        check_reading(deployment, "--include", pattern, readings, is_missed).await?;
    }
    for rule in rules.list.iter().filter(|rule| !rule.must_match()) {
        let is_missed = |it: Namespace<'_>| filter.watches(it) && !rules.is_named(it);
        check_reading(deployment, "the rule for", &rule.collections, rule.other_readings(), is_missed)
            .await?;
    }
    Ok(())
}

async fn check_reading(
    deployment: &Deployment,
    setting: &str,
    pattern: &Pattern,
    readings: Vec<Pattern>,
    is_missed: impl Fn(Namespace<'_>) -> bool,
) -> Result<()> {
    let [as_it_is, read_otherwise] =
        [vec![pattern.clone()], readings].map(|include| Filter { include, ..Filter::default() });
    if read_otherwise.include.is_empty() || !deployment.inventory(&as_it_is).await?.rules_out(pattern) {
        return Ok(());
    }
    let inventory = deployment.inventory(&read_otherwise).await?;
    let missed = inventory.watched(&read_otherwise).map(Collection::namespace).find(|&it| is_missed(it));
    missed.map_or(Ok(()), |missed| {
        Err(Failure::usage(
            Code::PatternIsRegex,
            format!(
                "{setting} {:?} matches no collection that exists, but seems to be meant for {missed}",
                pattern.as_str()
            ),
            format!(
                "{NO_REGEX}. For what is yet to be created, write the name of the database or collection \
                 alone"
            ),
        ))
    })
}

/// A misspelt name would leave in what the rule was meant to take out.
fn warn_of_idle_redaction(settings: &Settings, collections: &[&Collection]) {
    for rule in settings.rules.list.iter().filter(|rule| rule.must_match() && !collections.is_empty()) {
        if !collections.iter().any(|collection| rule.collections.matches(collection.namespace())) {
            warn!(
                code = %Code::PatternUnmatched,
                pattern = rule.collections.as_str(),
                "the rule for {:?} matches no watched collection that exists, so it has no effect yet; write db.coll",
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
            Code::PreImagesDisabled,
            format!(
                "{namespace} cannot be partitioned by {field}: its updates and deletes do not carry that field, and \
                 it keeps no pre-images"
            ),
            "turn on changeStreamPreAndPostImages with collMod (MongoDB 6.0 or later), partition by a field in _id, or \
             keep only inserts with operations = [\"insert\"]",
        ).with_ns(namespace.full_name())),
        _ => Ok(()),
    }
}
