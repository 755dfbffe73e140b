//! The collections to verify.

use std::rc::Rc;

use tracing::warn;

use super::codec::Codec;
use super::history::History;
use crate::code::Code;
use crate::config::{FullDocument, Settings};
use crate::event::{Namespace, Pattern, Timestamp};
use crate::failure::{Failure, Result};
use crate::format::key::RecordKey;
use crate::mongo::Topology;
use crate::runtime::retrying;
use crate::sink::{EndOffsets, Route};
use crate::snapshot::list_committed;
use crate::state::{CollectionSelector, Key};

const DOCUMENT_OPERATIONS: [&str; 4] = ["insert", "update", "replace", "delete"];

/// A collection, and what has been learnt of it so far.
pub struct Target {
    /// The index of this target in the list of all targets.
    pub number: u32,
    pub name: String,
    /// The topic that it has, or else would get.
    pub topic: String,
    pub route: Rc<Route>,
    pub codec: Codec,
    pub is_in_cluster: bool,
    pub has_shard_key_in_key: bool,
    pub is_looked_up: bool,
    /// Another stream may have written those of its records that do not name theirs.
    pub may_share_unnamed: bool,
    /// How far its topic was read, if others may write there too.
    pub read_to: Option<EndOffsets>,
    pub scanned: Scanned,
    pub history: History,
}

impl Target {
    pub fn new(settings: &Settings, number: u32, name: String, is_in_cluster: bool) -> Self {
        let namespace = Namespace::parse(name.as_bytes());
        let route = Rc::new(Route::new(settings, namespace));
        Self {
            codec: Codec::new(settings, namespace, Rc::clone(&route)),
            has_shard_key_in_key: is_in_cluster && settings.key == RecordKey::DocumentKey,
            is_looked_up: settings.images.full_document == FullDocument::Lookup
                || (route.plan.filter.is_some() && settings.looks_up_updates()),
            topic: route.destination.topic.clone(),
            may_share_unnamed: false,
            read_to: None,
            scanned: Scanned::default(),
            history: History::default(),
            number,
            name,
            route,
            is_in_cluster,
        }
    }

    pub fn namespace(&self) -> Namespace<'_> {
        Namespace::parse(self.name.as_bytes())
    }

    pub fn check_rules(&self) -> Result<()> {
        match DOCUMENT_OPERATIONS.into_iter().find(|operation| !self.route.plan.keeps(operation)) {
            None => Ok(()),
            Some(operation) => Err(Failure::usage(
                Code::VerifyUnsupported,
                format!(
                    "{} cannot be verified: a rule's `operations` leaves out {operation}, so its topic is not meant \
                     to match it",
                    self.namespace()
                ),
                "name only the other collections, as in `optail verify db.coll`",
            ).with_ns(self.namespace().full_name())),
        }
    }
}

pub fn selector_of(patterns: &[Pattern]) -> CollectionSelector {
    if patterns.is_empty() {
        CollectionSelector::All
    } else {
        CollectionSelector::Matching(patterns.to_vec())
    }
}

/// The collections that `patterns` match, in order of name, and a time by which any other had ceased to exist.
pub async fn choose(
    settings: &Settings,
    topology: &Topology,
    patterns: &[Pattern],
) -> Result<(Vec<Target>, Timestamp)> {
    let (wanted, time) = (selector_of(patterns), retrying(false, || topology.fresh_last_write()).await?);
    let list = || list_committed(topology, &settings.decoder.filter, Some(&wanted), Timestamp::ZERO);
    let mut targets = Vec::new();
    for collection in retrying(false, list).await?.collections {
        let is_outbox = settings.rules.plan(collection.namespace()).outbox.is_some();
        if collection.holds_documents() && !is_outbox {
            let target = Target::new(settings, targets.len() as u32, collection.name, topology.is_cluster());
            targets.push_mut(target).check_rules()?;
        } else {
            warn!(
                code = %Code::VerifyUnsupported,
                ns = collection.namespace().full_name(),
                "{} is not verified: {}",
                collection.namespace(),
                match is_outbox {
                    true => "the topics of an outbox are not meant to match it".to_owned(),
                    false => format!("a {} has no events", collection.kind),
                }
            );
        }
    }
    Ok((targets, time))
}

/// Fails if a pattern matches no target, unless it `may_match_more`.
pub fn check_matched(
    targets: &[Target],
    patterns: &[Pattern],
    may_match_more: impl Fn(&[Pattern]) -> Result<bool>,
) -> Result<()> {
    let unmatched = |cause| {
        Failure::usage(Code::PatternUnmatched, cause, "check the name, --uri, --include and --exclude")
    };
    for pattern in patterns {
        if !targets.iter().any(|it| pattern.matches(it.namespace()))
            && !may_match_more(std::slice::from_ref(pattern))?
        {
            return Err(unmatched(format!("{:?} matches no collection that is watched", pattern.as_str())));
        }
    }
    if targets.is_empty() && !may_match_more(patterns)? {
        return Err(unmatched("there is no collection that is watched".to_owned()));
    }
    Ok(())
}

/// What the scan of a collection has shown besides its documents.
#[derive(Default)]
pub struct Scanned {
    /// Every document that existed then, and did not change since, has been read.
    pub began: Timestamp,
    /// The documents may show changes later than the time of their read.
    pub is_inexact: bool,
    pub shard_key: Option<Key>,
}
