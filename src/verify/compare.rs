//! Goes through the sorted entries, one key at a time.

use tracing::{info, warn};

use super::finding::{Finding, Tally};
use super::replay::{Facts, Replay};
use super::spill::{Entry, Keyed, Sorted};
use super::subject::Subject;
use crate::code::Code;
use crate::failure::Result;
use crate::route::Partitioning;

pub fn compare(
    subjects: &[Subject],
    mut entries: Sorted,
    mut report: impl FnMut(&str, &[u8], Finding) -> Result<()>,
) -> Result<Tally> {
    let mut total = Tally::default();
    for subject in subjects {
        let mut tally = Tally::default();
        while let Some(next) = entries.peek().filter(|next| next.subject == subject.number) {
            let key = next.key.clone();
            let Some(finding) = judge(subject, &key, &mut entries)? else { continue };
            tally.add(finding);
            total.add(finding);
            if finding != Finding::Matching {
                report(&subject.name, &key, finding)?;
            }
        }
        info!(
            code = %Code::VerifyCompared,
            ns = subject.namespace().full_name(),
            "compared {}; {tally}",
            subject.namespace()
        );
        if tally.count(Finding::Unverifiable) > 0 {
            warn!(
                code = %Code::VerifyKeysUnverifiable,
                ns = subject.namespace().full_name(),
                "some keys of {} are unverifiable: {}",
                subject.namespace(),
                why_unverifiable(subject)
            );
        }
    }
    Ok(total)
}

/// Takes all the entries of this key. `None` if there was no document to compare.
fn judge(subject: &Subject, key: &[u8], entries: &mut Sorted) -> Result<Option<Finding>> {
    let is_its_own = |next: &Keyed| next.subject == subject.number && next.key == key;
    let lane_of = |next: &Keyed| if let Entry::Delivery(it) = &next.entry { Some(it.lane) } else { None };

    let mut facts = Facts { subject, key, readings: Vec::new(), first_insert: None };
    while let Some(entry) = entries.next_if(|next| is_its_own(next) && lane_of(next).is_none())? {
        match entry {
            Entry::Reading(reading) => facts.readings.push(reading),
            Entry::Insert(time) => drop(facts.first_insert.get_or_insert(time)),
            Entry::Delivery(_) => {}
        }
    }
    let is_broadcast = subject.route.plan.partitioning == Partitioning::Everywhere;
    let lanes = if is_broadcast { subject.history.extent.partitions.max(1) } else { 1 };
    let mut worst = None;
    for lane in 0..lanes {
        let mut replay = Replay::new(&facts);
        while let Some(Entry::Delivery(delivery)) =
            entries.next_if(|next| is_its_own(next) && lane_of(next) == Some(lane))?
        {
            replay.take(&delivery);
        }
        worst = worst.max(replay.finish());
    }
    Ok(worst)
}

fn why_unverifiable(subject: &Subject) -> &'static str {
    match &subject.history {
        history if history.is_whole => "they changed while it was verified; verify it again",
        history if history.extent.trimmed_until_millis.is_some() => {
            "Kafka has deleted the topic's oldest records; `optail snapshot` publishes the documents again"
        }
        _ if subject.has_shard_key_in_key => {
            "with --key document-key, no record ties a document's new key to its old one; or it has had no snapshot"
        }
        _ => "the topic has had no snapshot of it, which `optail snapshot` gives; or they changed meanwhile",
    }
}
