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
use crate::mongo::Deployment;
use crate::runtime::retrying;
use crate::verify::{self, Finding};

#[derive(Args)]
#[command(after_help = help::VERIFY_EXAMPLES, mut_args = help::show_only(&[
    "collections", "wait", "config", "name", "uri", "kafka", "kafka_option", "rate", "parallelism",
]))]
pub struct Arguments {
    /// db or db.coll; * is a wildcard [default: every watched collection]
    #[arg(value_name = "NS")]
    collections: Vec<PatternList>,

    /// Give up when the stream, MongoDB or Kafka makes no progress for this long
    #[arg(long, value_name = "SECONDS", default_value_t = 60, value_parser = value_parser!(u32).range(1..))]
    wait: u32,

    #[command(flatten)]
    _flags: Flags,
}

pub async fn run(mut settings: Settings, Arguments { collections, wait, .. }: Arguments) -> Result<()> {
    let collections = resolve_names(&mut settings, &collections).await?;
    let mut out = BufWriter::new(io::stdout());
    let print = |namespace: &str, key: &[u8], finding: Finding| {
        // Another producer's key may be anything.
        let key: Value = serde_json::from_slice(key).unwrap_or_else(|_| String::from_utf8_lossy(key).into());
        let line = json!({ "finding": finding.name(), "namespace": namespace, "key": key });
        written(writeln!(out, "{line}"))
    };
    let total = verify::verify(&settings, collections, Duration::from_secs(wait.into()), print).await?;
    written(out.flush())?;
    if total.has_mismatch() {
        return Err(Failure::fatal(
            Code::VerifyMismatch,
            format!("Kafka does not match MongoDB; {total}"),
            "check that these are the stream's own settings. `optail snapshot NS` then fixes what is missing or \
             differing; an extra key needs a tombstone, or a consumer that sweeps by --snapshot-markers",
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

/// Reads the settings' patterns as the stream does, and `lists` likewise.
async fn resolve_names(settings: &mut Settings, lists: &[PatternList]) -> Result<Vec<Pattern>> {
    let mut include = settings.patterns_in_question();
    include.extend(lists.iter().flat_map(PatternList::in_question));
    if include.is_empty() {
        return Ok(lists.iter().flat_map(PatternList::items).cloned().collect());
    }
    let deployment = retrying(false, || Deployment::discover(&settings.connection)).await?;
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
