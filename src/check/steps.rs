//! Runs the steps of the check, and passes what one has found to the next.

use std::sync::Arc;

use super::kafka::Kafka;
use super::report::Report;
use super::timeout::with_timeout;
use super::{change_stream, members, patterns, reads, rules, schemas, start, stored};
use crate::config::Settings;
use crate::daemon::check_rules;
use crate::pipeline::{checkpoint_to_resume, unless_corrupt};
use crate::pool::check_record_key;
use crate::sweep::seems_first_start;

const LISTING: &str = "listing the collections";

pub async fn examine(settings: &mut Settings, report: &mut Report) {
    let local = stored::examine_state_directory(settings, report).await;
    // MongoDB and Kafka are tried in parallel, as each takes seconds to show that nothing answers.
    let reaching_kafka = Kafka::connect(settings.kafka.clone());
    let mongodb = members::examine(settings, local.iter().flatten().flatten().next(), report).await;
    let kafka = report.require(reaching_kafka.await).flatten();
    kafka.iter().for_each(|kafka| kafka.report_brokers(report));

    let mut inventory = None;
    if let Some(mongodb) = &mongodb {
        report.require(with_timeout(LISTING, mongodb.deployment.resolve_names(settings, false)).await);
        let brokers = kafka.as_ref().map(Kafka::brokers);
        report.require(
            with_timeout("checking the rules", check_rules(settings, &mongodb.deployment, brokers)).await,
        );
        report.require(
            with_timeout(
                "checking the shard keys",
                check_record_key(settings, mongodb.deployment.collections_sharded_beyond_id()),
            )
            .await,
        );
        // Without the inventory, patterns, pre-images and topics would go unchecked, so a failure to list is a failure
        // of the check.
        inventory = report
            .require(with_timeout(LISTING, mongodb.deployment.inventory(&settings.decoder.filter)).await);
        if let Some(inventory) = &inventory {
            patterns::examine(settings, inventory, report);
            rules::examine(settings, mongodb, inventory, report).await;
        }
    }

    let in_kafka = match &kafka {
        Some(kafka) => kafka.examine_checkpoint_topic(report).await,
        None => settings.kafka.is_none().then_some(None),
    };
    let has_run = matches!(in_kafka, Some(Some(_)));
    let local =
        local.and_then(|local| report.require(unless_corrupt(local, in_kafka.iter().flatten().next())));
    let both_were_read = local.is_some() && in_kafka.is_some();
    let local = local.flatten();
    let seems_first_start =
        both_were_read && seems_first_start(local.as_ref(), in_kafka.iter().flatten().next());
    // `--from` is checked only if no checkpoint that is out of reach could override it.
    let start_is_known = both_were_read || has_run || local.is_some();
    // With Kafka out of reach, it is unknown whether the state directory's checkpoint is the only one.
    let checkpoint = match in_kafka {
        Some(in_kafka) => checkpoint_to_resume(settings, local.clone(), in_kafka),
        None => local.clone().unwrap_or_default(),
    };
    let belongs = mongodb.as_ref().is_some_and(|mongodb| {
        let identity_check = report
            .require(mongodb.deployment.check_identity_or_restore(&checkpoint, settings.on_history_lost));
        if let Some(Some(loss)) = &identity_check {
            report.warn(loss.code, &loss.cause, "none is needed, as --on-history-lost accepts the gap");
        }
        identity_check == Some(None)
    });
    if let Some(kafka) = &kafka {
        kafka.examine_pool(settings, has_run, report).await;
        kafka.examine_transactions(report).await;
    }
    let output = kafka
        .as_ref()
        .map(|kafka| Some(Arc::clone(kafka.brokers())))
        .or(settings.kafka.is_none().then_some(None));
    let checkpoint = match output {
        Some(output) => start::in_scope(settings, output, checkpoint, has_run, local.as_ref(), report).await,
        None => checkpoint,
    };
    if let Some(mongodb) = &mongodb {
        let start = (belongs && start_is_known).then_some(&checkpoint);
        match mongodb.deployment.reads_oplog() {
            true => start::examine(settings, mongodb, start, report).await,
            false => change_stream::examine(settings, mongodb, start, report).await,
        }
        reads::examine(settings, mongodb, inventory.as_ref(), &checkpoint, report).await;
    }
    if let Some(kafka) = &kafka {
        if seems_first_start {
            kafka.examine_first_start(settings, report);
        }
        kafka.examine_topics(settings, inventory.as_ref(), report).await;
    }
    let listed = mongodb.as_ref().map(|mongodb| &*mongodb.deployment).zip(inventory.as_ref());
    schemas::examine(settings, listed, kafka.as_ref().map(Kafka::brokers), report).await;
}
