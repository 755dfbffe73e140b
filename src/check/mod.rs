//! Finds out whether a stream would work, and changes nothing.
//!
//! The steps come in the order in which `run` takes them, so the first failure is the one that `run` would exit
//! with. A step is left out only if it needs something that has already been reported as missing.

mod kafka;
mod members;
mod oplog;
mod patterns;
mod reads;
mod report;
mod rules;
mod start;
mod stored;

use std::time::Duration;

use self::kafka::Kafka;
pub use self::report::Report;
use crate::checkpoint::Checkpoint;
use crate::code::Code;
use crate::config::Settings;
use crate::failure::{Failure, Result};
use crate::pipeline::{check_key, check_rules, checkpoint_to_resume};
use crate::sink::Output;

/// A little more than the longest that one request takes to fail by itself, with a better message.
const STEP_LIMIT: Duration = Duration::from_secs(12);

const LISTING: &str = "listing the collections";

pub async fn examine(settings: &mut Settings, report: &mut Report) {
    let local = stored::examine_folder(settings, report).await;
    // Each takes seconds to find that nothing answers.
    let reaching_kafka = Kafka::reach(settings.kafka.clone());
    let mongodb = members::examine(settings, report).await;
    let kafka = report.require(reaching_kafka.await).flatten();
    kafka.iter().for_each(|kafka| kafka.report_brokers(report));

    let mut inventory = None;
    if let Some(mongodb) = &mongodb {
        report.require(in_time(LISTING, mongodb.deployment.resolve_names(settings, false)).await);
        let output = kafka.as_ref().map_or(Output::Stdout, Kafka::output);
        report.require(
            in_time("checking the rules", check_rules(settings, &mongodb.deployment, &output)).await,
        );
        report.require(in_time("checking the shard keys", check_key(settings, &mongodb.deployment)).await);
        // Without it, patterns, pre-images and topics would go unchecked, and the check must not pass.
        inventory =
            report.require(in_time(LISTING, mongodb.deployment.inventory(&settings.decoder.filter)).await);
        if let Some(inventory) = &inventory {
            patterns::examine(settings, inventory, report);
            rules::examine(settings, mongodb, inventory, report).await;
        }
    }

    let copy = match &kafka {
        Some(kafka) => kafka.examine_checkpoint_topic(report).await,
        None => settings.kafka.is_none().then_some(None),
    };
    let has_run = matches!(copy, Some(Some(_)));
    let local = local
        .and_then(|local| report.require(Checkpoint::unless_damaged(local, copy.iter().flatten().next())));
    let both_were_read = local.is_some() && copy.is_some();
    let local = local.flatten();
    // Otherwise `--from` would be judged, though a checkpoint that is out of reach may override it.
    let start_is_known = both_were_read || has_run || local.is_some();
    // With Kafka out of reach, it is unknown whether the state folder's checkpoint is the only one.
    let checkpoint = match copy {
        Some(copy) => checkpoint_to_resume(settings, local.clone(), copy),
        None => local.clone().unwrap_or_default(),
    };
    let belongs = mongodb.as_ref().is_some_and(|mongodb| {
        let vetted = report.require(mongodb.deployment.vet_for_run(&checkpoint, settings.on_history_lost));
        if let Some(Some(loss)) = &vetted {
            report.warn(loss.code, &loss.cause, "none is needed, as --on-history-lost accepts the gap");
        }
        vetted == Some(None)
    });
    if let Some(kafka) = &kafka {
        kafka.examine_pool(settings, has_run, report).await;
        kafka.examine_transactions(report).await;
    }
    let output = kafka.as_ref().map(Kafka::output).or(settings.kafka.is_none().then_some(Output::Stdout));
    let checkpoint = match output {
        Some(output) => start::in_scope(settings, output, checkpoint, has_run, local.as_ref(), report).await,
        None => checkpoint,
    };
    if let Some(mongodb) = &mongodb {
        start::examine(settings, mongodb, (belongs && start_is_known).then_some(&checkpoint), report).await;
        reads::examine(settings, mongodb, inventory.as_ref(), &checkpoint, report).await;
    }
    if let Some(kafka) = &kafka {
        kafka.examine_topics(settings, inventory.as_ref(), report).await;
    }
}

async fn in_time<T>(step: &str, work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(STEP_LIMIT, work).await.unwrap_or_else(|_| {
        Err(Failure::transient(
            Code::CheckTimedOut,
            format!("{step} took more than {} s", STEP_LIMIT.as_secs()),
            "look for a server that is frozen or overloaded, and try again",
        ))
    })
}
