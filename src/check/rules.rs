//! Shows what each field of a rule matches in a sample of documents. A misspelt field is published without any error,
//! so this is where it can be seen. Only names and counts are shown, never a value.

use std::collections::{BTreeMap, BTreeSet};

use super::Report;
use super::members::MongoDb;
use super::report::{counted, listed};
use super::timeout::with_timeout;
use crate::code::Code;
use crate::config::Settings;
use crate::event::Collection;
use crate::failure::Result;
use crate::mongo::Inventory;
use crate::route::{FieldCounts, FieldPath, FieldUse, Plan, Rule};

/// A rule with a wildcard may match thousands.
const COLLECTIONS_FOR_EACH_RULE: usize = 20;

struct Sample {
    fields: FieldCounts,
    plan: Plan,
}

/// By the name of the collection.
type Samples<'a> = BTreeMap<&'a str, Sample>;

pub async fn examine(settings: &Settings, mongodb: &MongoDb, inventory: &Inventory, report: &mut Report) {
    let matching = |rule: &Rule| {
        let watched = inventory.watched(&settings.decoder.filter);
        Vec::from_iter(watched.filter(|it| rule.collections.matches(it.namespace())))
    };
    let rules = Vec::from_iter(settings.rules.list.iter().map(|rule| (rule, matching(rule))));
    let with_fields = rules.iter().filter(|(rule, _)| rule.fields().next().is_some());
    let wanted = with_fields.flat_map(|(_, collections)| collections.iter().take(COLLECTIONS_FOR_EACH_RULE));
    let wanted = BTreeMap::from_iter(wanted.map(|&it| (&it.name, it))).into_values();
    let sampled = take_samples(settings, mongodb, wanted, report).await;
    let Some(samples) = report.require(sampled) else { return };

    for (rule, collections) in rules.iter().filter(|(_, collections)| !collections.is_empty()) {
        let subject = format!("the rule for {:?}", rule.collections.as_str());
        let names = Vec::from_iter(collections.iter().map(|it| it.name.as_str()));
        let own = Vec::from_iter(names.iter().filter_map(|name| samples.get_key_value(name)));
        report.ok(&format!(
            "{subject} applies to {}: {}",
            counted(names.len(), "collection"),
            listed(&names)
        ));
        for (field_use, path) in rule.fields().filter(|_| !own.is_empty()) {
            report_field(&subject, field_use, &path, &own, report);
        }
    }
}

async fn take_samples<'a>(
    settings: &Settings,
    mongodb: &MongoDb,
    collections: impl Iterator<Item = &'a Collection>,
    report: &mut Report,
) -> Result<Samples<'a>> {
    let (mut samples, mut unreadable) = (Samples::new(), Vec::new());
    for collection in collections {
        let read = async { mongodb.deployment.default_server().await?.sample(&collection.name).await };
        match with_timeout("sampling documents", read).await? {
            Some(documents) => {
                let fields = FieldCounts::of(documents.iter().map(|document| document.view()));
                samples.insert(
                    &collection.name,
                    Sample { fields, plan: settings.rules.plan(collection.namespace()) },
                );
            }
            None => unreadable.push(&collection.name),
        }
    }
    if !unreadable.is_empty() {
        report.warn(
            Code::MongodbUnauthorized,
            &format!(
                "this account may not read {}, so the rules' fields are not checked there",
                listed(&unreadable)
            ),
            "run this check once with an account that has `find` on them",
        );
    }
    Ok(samples)
}

fn report_field(
    subject: &str,
    field_use: FieldUse,
    path: &FieldPath,
    samples: &[(&&str, &Sample)],
    report: &mut Report,
) {
    let (mut found, mut near_misses) = (BTreeMap::<&str, usize>::new(), BTreeMap::new());
    for (collection, Sample { fields, plan }) in samples {
        let matches = Vec::from_iter(fields.matching(field_use, path));
        if matches.is_empty() {
            // A field that another path of the rules already covers is not the one that was meant.
            let is_left_out = |name: &&str| !plan.treats_as(field_use, name);
            near_misses.extend(fields.near(path).filter(is_left_out).map(|name| (name, collection)));
        }
        matches.into_iter().for_each(|(name, count)| *found.entry(name).or_default() += count);
    }

    let total =
        counted(samples.iter().map(|(_, sample)| sample.fields.documents()).sum(), "sampled document");
    let claim = format!("{subject} {field_use} {path}");
    let counts = Vec::from_iter(found.iter().map(|(name, count)| format!("{name:?} in {count}")));
    if !found.is_empty() {
        report.ok(&format!("{claim}, which matches {} of {total}", counts.join(" and ")));
    }
    if !near_misses.is_empty() {
        let collections = Vec::from_iter(BTreeSet::from_iter(near_misses.values().map(|name| ***name)));
        report.warn(
            Code::RuleFieldUnmatched,
            &format!("{claim}, which matches nothing in the sample of {}", listed(&collections)),
            &format!("did you mean {}?", listed(&Vec::from_iter(near_misses.keys()))),
        );
    } else if found.is_empty() {
        report.warn(
            Code::RuleFieldUnmatched,
            &format!("{claim}, which matches nothing in {total}"),
            "check its spelling, unless the field is rare or yet to come",
        );
    }
}
