//! `optail verify`.

use std::io::{self, BufWriter, ErrorKind, Write};
use std::time::Duration;

use clap::{Args, value_parser};
use serde_json::{Value, json};
use tracing::info;

use super::help;
use crate::code::Code;
use crate::config::{Flags, PatternList, Settings};
use crate::event::{Filter, Pattern};
use crate::failure::{Failure, Result};
use crate::runtime::retrying;
use crate::source::live::reach_any;
use crate::verify::{Finding, Mismatch, Repairs, Tally, Verifier};

#[derive(Args)]
#[command(after_help = help::VERIFY_EXAMPLES, mut_args = help::show_only(&[
    "collections", "repair", "wait", "config", "name", "state_dir", "uri", "kafka", "kafka_option", "rate", "parallelism",
]))]
pub struct Arguments {
    /// db or db.coll; * is a wildcard [default: every watched collection]
    #[arg(value_name = "NS")]
    collections: Vec<PatternList>,

    /// Have the daemon in --state-dir mend what is missing, extra or differing, and then verify again
    #[arg(long)]
    repair: bool,

    /// Give up when the stream, MongoDB or Kafka makes no progress for this long
    #[arg(long, value_name = "SECONDS", default_value_t = 60, value_parser = value_parser!(u32).range(1..))]
    wait: u32,

    #[command(flatten)]
    _flags: Flags,
}

pub async fn run(
    mut settings: Settings,
    Arguments { collections, repair, wait, .. }: Arguments,
) -> Result<()> {
    let collections = resolve_names(&mut settings, &collections).await?;
    let verifier = Verifier::connect(&settings, collections, Duration::from_secs(wait.into())).await?;
    let mut out = BufWriter::new(io::stdout());
    let total = match repair {
        true => verify_and_repair(&verifier, &mut out).await?,
        false => verifier.verify(|mismatch| print(&mut out, &mismatch, false)).await?,
    };
    written(out.flush())?;
    if total.has_mismatch() {
        return Err(Failure::fatal(
            Code::VerifyMismatch,
            format!("Kafka does not match MongoDB; {total}"),
            if repair {
                "check that these are the stream's own settings. Then look in the daemon's log for keys that it could not \
                 mend, and for another program that writes to the topic"
            } else {
                "check that these are the stream's own settings. `optail verify --repair` then mends it"
            },
        ));
    }
    if total.count(Finding::Matching) == 0 && total.count(Finding::Unverifiable) > 0 {
        return Err(Failure::fatal(
            Code::VerifyInconclusive,
            format!("not one key could be verified; {total}"),
            "check that these are the stream's own settings, with its --topic. `optail snapshot NS` gives a topic the \
             documents that it never had",
        ));
    }
    info!(code = %Code::VerifyPassed, "no mismatch was found; {total}");
    Ok(())
}

/// Returns the tally of the last verification.
async fn verify_and_repair(verifier: &Verifier<'_>, out: &mut impl Write) -> Result<Tally> {
    let mut repairs = Repairs::connect(verifier).await?;
    let found = verifier
        .verify(|mismatch| repairs.add(&mismatch).and_then(|is_added| print(out, &mismatch, is_added)));
    let found = found.await?;
    if !found.has_mismatch() {
        return Ok(found);
    }
    repairs.send().await?;
    written(out.flush())?;
    info!(code = %Code::RepairRequested, "the daemon is mending what was found, and all is then verified again; {found}");
    verifier.verify(|mismatch| print(out, &mismatch, false)).await
}

/// One line for each partition that the finding applies to.
fn print(
    out: &mut impl Write,
    Mismatch { namespace, topic, key, verdict, .. }: &Mismatch<'_>,
    is_repaired: bool,
) -> Result<()> {
    // Another producer's key may be anything.
    let key: Value = serde_json::from_slice(key).unwrap_or_else(|_| String::from_utf8_lossy(key).into());
    let mut lines =
        Vec::from_iter(verdict.partitions.iter().map(|&partition| (verdict.finding, Some(partition))));
    if lines.is_empty() && verdict.finding != Finding::Extra {
        lines.push((verdict.finding, None));
    }
    lines.extend(verdict.extra.iter().map(|copy| (Finding::Extra, Some(copy.partition))));
    lines.into_iter().try_for_each(|(finding, partition)| {
        let mut line =
            json!({ "finding": finding.name(), "namespace": namespace, "key": key, "topic": topic, "partition": partition });
        if is_repaired {
            line["repair"] = "requested".into();
        }
        written(writeln!(out, "{line}"))
    })
}

/// Reads the settings' patterns as the stream does, and `lists` likewise.
async fn resolve_names(settings: &mut Settings, lists: &[PatternList]) -> Result<Vec<Pattern>> {
    let mut include = settings.patterns_in_question();
    include.extend(lists.iter().flat_map(PatternList::in_question));
    if include.is_empty() {
        return Ok(lists.iter().flat_map(PatternList::items).cloned().collect());
    }
    let deployment = retrying(false, || reach_any(settings)).await?;
    let in_question = Filter { include, ..Filter::default() };
    let inventory = retrying(false, || deployment.inventory(&in_question)).await?;
    let exists = |pattern: &Pattern| inventory.has_match(pattern);
    settings.resolve_names(&exists)?;
    Ok(lists.iter().flat_map(|list| list.resolve(&exists)).collect())
}

/// A reader that has gone, as `head` does, must not change the exit code.
fn written(outcome: io::Result<()>) -> Result<()> {
    match outcome {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(Failure::of_stdout(error)),
        _ => Ok(()),
    }
}
