//! Rules and exclusions that are not known to match any collection, and so may be misspelt.
//!
//! Invariant: no event is published from a collection that such a pattern nearly matches, until the pattern is
//! confirmed to match another collection. Events are encoded where nothing can wait for a server, so such an event only
//! starts a search and fails transiently. Sessions resume from the checkpoint until the search has ended.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::mpsc::UnboundedSender;

use crate::code::Code;
use crate::event::Namespace;
use crate::failure::{Failure, Result};
use crate::route::{NO_REGEX, Purpose, Rules, UnconfirmedPattern};

/// What a search for a pattern's collections has shown.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SearchOutcome {
    Exists,
    NotListed,
    /// The account may not list collections.
    NotInOplog,
    /// The account may not list every database, and the oplog is not read.
    NotVisible,
    NotInDump,
}

#[derive(Clone)]
enum Search {
    NotBegun,
    UnderWay,
    Ended(Result<SearchOutcome>),
}

/// Clones share the list, so a pattern that one task confirms is confirmed for all tasks.
#[derive(Clone, Default)]
pub struct Unmatched {
    patterns: Arc<Mutex<Vec<(UnconfirmedPattern, Search)>>>,
    /// The receiver of a pattern must call [`record_search`](Self::record_search) for it. A replay has no server to
    /// search.
    pub searcher: Option<UnboundedSender<UnconfirmedPattern>>,
}

impl Unmatched {
    pub fn new(patterns: impl Iterator<Item = UnconfirmedPattern>) -> Self {
        let patterns = patterns.map(|unconfirmed| (unconfirmed, Search::NotBegun)).collect();
        Self { patterns: Arc::new(Mutex::new(patterns)), searcher: None }
    }

    pub fn patterns(&self, is_wanted: impl Fn(&UnconfirmedPattern) -> bool) -> Vec<UnconfirmedPattern> {
        self.lock()
            .iter()
            .map(|(unconfirmed, _)| unconfirmed)
            .filter(|unconfirmed| is_wanted(unconfirmed))
            .cloned()
            .collect()
    }

    /// The patterns that may have been meant for this collection.
    pub fn patterns_near(&self, namespace: Namespace<'_>, rules: &Rules) -> Vec<UnconfirmedPattern> {
        self.patterns(|unconfirmed| rules.may_be_meant_for(unconfirmed, namespace))
    }

    pub fn is_empty(&self) -> bool {
        self.lock().is_empty()
    }

    /// Confirms each pattern that matches this collection. Returns whether there was any.
    pub fn note(&self, namespace: Namespace<'_>) -> bool {
        self.lock().extract_if(.., |(unconfirmed, _)| unconfirmed.pattern.matches(namespace)).count() > 0
    }

    pub fn record_search(&self, unconfirmed: &UnconfirmedPattern, outcome: Result<SearchOutcome>) {
        let mut patterns = self.lock();
        patterns.retain(|(other, _)| other != unconfirmed || outcome != Ok(SearchOutcome::Exists));
        for (_, search) in patterns.iter_mut().filter(|(other, _)| other == unconfirmed) {
            *search = Search::Ended(outcome.clone());
        }
    }

    /// Fails while the pattern is unconfirmed. The failure is transient if the search for its collections has yet to
    /// end.
    pub fn check_confirmed(&self, unconfirmed: &UnconfirmedPattern, namespace: Namespace<'_>) -> Result<()> {
        let mut patterns = self.lock();
        let Some((_, search)) = patterns.iter_mut().find(|(other, _)| other == unconfirmed) else {
            return Ok(());
        };
        let Some(searcher) = &self.searcher else {
            return SearchOutcome::NotInDump.judge(unconfirmed, namespace);
        };
        match search {
            Search::Ended(outcome) => return outcome.clone()?.judge(unconfirmed, namespace),
            Search::UnderWay => {}
            Search::NotBegun => {
                if searcher.send(unconfirmed.clone()).is_ok() {
                    *search = Search::UnderWay;
                }
            }
        }
        Err(Failure::transient(
            Code::PatternUnconfirmed,
            format!(
                "{namespace} waits while optail makes sure that {unconfirmed} is not a misspelling of it"
            ),
            "grant the account `listCollections`, so that the oplog need not be searched",
        )
        .with_ns(namespace.full_name()))
    }

    fn lock(&self) -> MutexGuard<'_, Vec<(UnconfirmedPattern, Search)>> {
        self.patterns.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl SearchOutcome {
    /// Fails unless `namespace`, which the pattern nearly matches, may be published.
    pub fn judge(self, unconfirmed: &UnconfirmedPattern, namespace: Namespace<'_>) -> Result<()> {
        let (problem, grant) = match self {
            SearchOutcome::Exists => return Ok(()),
            SearchOutcome::NotListed => ("matches no collection that exists", ""),
            SearchOutcome::NotInOplog => (
                "may be misspelt: optail cannot list collections with this account, the oplog shows none that it \
                 matches",
                ". Or grant `listCollections` (and `listDatabases` for a * in a database's name), so that optail \
                 can tell",
            ),
            SearchOutcome::NotVisible => ("matches no collection that this account may see", ""),
            SearchOutcome::NotInDump => (
                "may be misspelt: a replay cannot list collections, the dump has shown none that it matches",
                "",
            ),
        };
        let danger = match unconfirmed.purpose {
            Purpose::Redaction => "would be published without that rule",
            Purpose::Exclusion => "would be published",
        };
        let hint = if unconfirmed.matches_if_read_otherwise(namespace) {
            format!("Note that {NO_REGEX}. ")
        } else {
            String::new()
        };
        Err(Failure::usage(
            Code::PatternMisspelt,
            format!("{unconfirmed} {problem}, and {namespace} {danger}"),
            format!(
                "did you mean {namespace}? {hint}If the pattern is right, publish that collection by adding a [[rule]] \
                 with nothing but collection = {namespace}, or --exclude it{grant}"
            ),
        ).with_ns(namespace.full_name()))
    }
}
