//! Goes through the sorted entries, one key at a time.

use tracing::{info, warn};

use super::finding::{Finding, Mismatch, Tally, Verdict};
use super::fold::{Fold, KeyFacts};
use super::spill::{DocumentRead, Entry, Keyed, Sorted};
use super::target::Target;
use crate::code::Code;
use crate::event::DocumentKey;
use crate::failure::Result;
use crate::raw::Document;
use crate::route::Partitioning;

pub fn compare(
    targets: &[Target],
    mut entries: Sorted,
    mut report: impl FnMut(Mismatch<'_>) -> Result<()>,
) -> Result<Tally> {
    let mut total = Tally::default();
    for target in targets {
        let mut tally = Tally::default();
        while let Some(next) = entries.peek().filter(|next| next.target == target.number) {
            let key = next.key.clone();
            let facts = take_facts(target, &key, &mut entries)?;
            let Some(verdict) = judge(&facts, &mut entries)? else { continue };
            tally.add(verdict.finding);
            total.add(verdict.finding);
            if verdict.finding != Finding::Matching {
                let (namespace, topic, full_key) =
                    (&target.name, &target.topic, &target.codec.full_key(&key));
                let (is_shared, read_to) =
                    (facts.overwritten.iter().any(|it| !it.is_deleted), target.read_to.as_ref());
                report(Mismatch {
                    namespace,
                    topic,
                    key: &key,
                    full_key,
                    verdict: &verdict,
                    is_shared,
                    read_to,
                })?;
            }
        }
        info!(
            code = %Code::VerifyCompared,
            ns = target.namespace().full_name(),
            "compared {}; {tally}",
            target.namespace()
        );
        if tally.count(Finding::Unverifiable) > 0 {
            warn!(
                code = %Code::VerifyKeysUnverifiable,
                ns = target.namespace().full_name(),
                "some keys of {} are unverifiable: {}",
                target.namespace(),
                why_unverifiable(target)
            );
        }
    }
    Ok(total)
}

/// Takes the entries of this key that come before its records.
fn take_facts<'a>(target: &'a Target, key: &'a [u8], entries: &mut Sorted) -> Result<KeyFacts<'a>> {
    let mut facts = KeyFacts { target, key, reads: Vec::new(), first_insert: None, overwritten: Vec::new() };
    while let Some(entry) = entries.next_if(|next| is_of(next, &facts) && fold_group_of(next).is_none())? {
        match entry {
            Entry::DocumentRead(read, document) => {
                facts.reads.push(DocumentRead {
                    digest: final_digest(target, &document).unwrap_or(read.digest),
                    ..read
                });
            }
            Entry::Insert(time) => drop(facts.first_insert.get_or_insert(time)),
            Entry::Overwritten(copy) => facts.overwritten.push(copy),
            Entry::TopicRecord(_) => {}
        }
    }
    Ok(facts)
}

/// `None` unless the scan has kept the document, which it has found to be well formed.
fn final_digest(target: &Target, document: &[u8]) -> Option<u128> {
    let document = Document::new(document).ok()?;
    Some(target.codec.published(DocumentKey::Id(document.at(b"_id")?), document).ok()?.digest())
}

/// Takes the records of this key. `None` if there was no document to compare.
fn judge(facts @ KeyFacts { target, .. }: &KeyFacts<'_>, entries: &mut Sorted) -> Result<Option<Verdict>> {
    let is_broadcast = target.route.plan.partitioning == Partitioning::Everywhere;
    let fold_groups = if is_broadcast { target.history.retention.partitions.max(1) } else { 1 };
    let mut verdicts = Vec::new();
    for fold_group in 0..fold_groups {
        let mut fold = Fold::new(facts, is_broadcast.then_some(fold_group));
        while let Some(Entry::TopicRecord(topic_record)) =
            entries.next_if(|next| is_of(next, facts) && fold_group_of(next) == Some(fold_group))?
        {
            fold.take(&topic_record);
        }
        verdicts.extend(fold.finish());
    }
    Ok(verdicts.into_iter().reduce(Verdict::and))
}

fn is_of(entry: &Keyed, facts: &KeyFacts<'_>) -> bool {
    entry.target == facts.target.number && entry.key == facts.key
}

fn fold_group_of(keyed: &Keyed) -> Option<i32> {
    if let Entry::TopicRecord(it) = &keyed.entry { Some(it.fold_group) } else { None }
}

fn why_unverifiable(target: &Target) -> &'static str {
    match &target.history {
        _ if target.may_share_unnamed => {
            "their records do not name a stream, and may be another's; or they changed meanwhile"
        }
        history if history.is_complete => "they changed while it was verified; verify it again",
        history if history.retention.trimmed_until_millis.is_some() => {
            "Kafka has deleted the topic's oldest records; `optail snapshot` publishes the documents again"
        }
        _ if target.has_shard_key_in_key => {
            "with --key document-key, no record ties a document's new key to its old one; or it has had no snapshot"
        }
        _ => "the topic has had no snapshot of it, which `optail snapshot` gives; or they changed meanwhile",
    }
}
