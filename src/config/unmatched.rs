//! Rules and exclusions that are not known to match any collection, and so may be misspelt.
//!
//! Events are encoded where nothing can wait for a server. So an event that such a pattern nearly matches only asks for
//! a search. The stream is retried from its checkpoint until that search has ended.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::mpsc::UnboundedSender;

use crate::code::Code;
use crate::event::Namespace;
use crate::failure::{Failure, Result};
use crate::route::{Doubt, NO_REGEX, Purpose, Rules};

/// What a search for a pattern's collections has shown.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Finding {
    Exists,
    NotListed,
    /// The account may not list collections.
    NotInOplog,
    NotInDump,
}

#[derive(Clone)]
enum Search {
    NotBegun,
    UnderWay,
    Ended(Result<Finding>),
}

/// Its clones share their doubts, so what one shard's events settle is settled for all.
#[derive(Clone, Default)]
pub struct Unmatched {
    doubts: Arc<Mutex<Vec<(Doubt, Search)>>>,
    /// Whoever receives a doubt must [`settle`](Self::settle) it. A replay has no server to search.
    pub searcher: Option<UnboundedSender<Doubt>>,
}

impl Unmatched {
    pub fn new(doubts: impl Iterator<Item = Doubt>) -> Self {
        let doubts = doubts.map(|doubt| (doubt, Search::NotBegun)).collect();
        Self { doubts: Arc::new(Mutex::new(doubts)), searcher: None }
    }

    pub fn doubts(&self, is_wanted: impl Fn(&Doubt) -> bool) -> Vec<Doubt> {
        self.lock().iter().map(|(doubt, _)| doubt).filter(|doubt| is_wanted(doubt)).cloned().collect()
    }

    /// Those that may have been meant for this collection.
    pub fn doubts_about(&self, namespace: Namespace<'_>, rules: &Rules) -> Vec<Doubt> {
        self.doubts(|doubt| rules.may_be_meant_for(doubt, namespace))
    }

    pub fn is_empty(&self) -> bool {
        self.lock().is_empty()
    }

    /// Ends the doubt about each pattern that matches this collection. Returns whether there was any.
    pub fn note(&self, namespace: Namespace<'_>) -> bool {
        self.lock().extract_if(.., |(doubt, _)| doubt.pattern.matches(namespace)).count() > 0
    }

    pub fn settle(&self, doubt: &Doubt, finding: Result<Finding>) {
        let mut doubts = self.lock();
        doubts.retain(|(other, _)| other != doubt || finding != Ok(Finding::Exists));
        for (_, search) in doubts.iter_mut().filter(|(other, _)| other == doubt) {
            *search = Search::Ended(finding.clone());
        }
    }

    /// Fails while `doubt` stands. The failure may pass if the search for its collections has yet to end.
    pub fn hold_back(&self, doubt: &Doubt, namespace: Namespace<'_>) -> Result<()> {
        let mut doubts = self.lock();
        let Some((_, search)) = doubts.iter_mut().find(|(other, _)| other == doubt) else { return Ok(()) };
        let Some(searcher) = &self.searcher else { return Finding::NotInDump.judge(doubt, namespace) };
        match search {
            Search::Ended(finding) => return finding.clone()?.judge(doubt, namespace),
            Search::UnderWay => {}
            Search::NotBegun => {
                if searcher.send(doubt.clone()).is_ok() {
                    *search = Search::UnderWay;
                }
            }
        }
        Err(Failure::transient(
            Code::PatternUnconfirmed,
            format!("{namespace} waits while optail makes sure that {doubt} is not a misspelling of it"),
            "grant the account `listCollections`, so that the oplog need not be searched",
        )
        .with_ns(namespace.full_name()))
    }

    fn lock(&self) -> MutexGuard<'_, Vec<(Doubt, Search)>> {
        self.doubts.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Finding {
    /// Whether `namespace`, which `doubt` nearly matches, may be published.
    pub fn judge(self, doubt: &Doubt, namespace: Namespace<'_>) -> Result<()> {
        let (problem, grant) = match self {
            Finding::Exists => return Ok(()),
            Finding::NotListed => ("matches no collection that exists", ""),
            Finding::NotInOplog => (
                "may be misspelt: optail cannot list collections with this account, the oplog shows none that it \
                 matches",
                ". Or grant `listCollections` (and `listDatabases` for a * in a database's name), so that optail \
                 can tell",
            ),
            Finding::NotInDump => (
                "may be misspelt: a replay cannot list collections, the dump has shown none that it matches",
                "",
            ),
        };
        let danger = match doubt.purpose {
            Purpose::Redaction => "would be published without that rule",
            Purpose::Exclusion => "would be published",
        };
        let hint = if doubt.matches_if_read_otherwise(namespace) {
            format!("Note that {NO_REGEX}. ")
        } else {
            String::new()
        };
        Err(Failure::usage(
            Code::PatternMisspelt,
            format!("{doubt} {problem}, and {namespace} {danger}"),
            format!(
                "did you mean {namespace}? {hint}If the pattern is right, publish that collection by adding a [[rule]] \
                 with nothing but collection = {namespace}, or --exclude it{grant}"
            ),
        ).with_ns(namespace.full_name()))
    }
}
