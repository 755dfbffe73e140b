//! Lists the collections in the included databases, as far as the account may see them, to find the patterns that match
//! nothing.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use bson::{Document, doc};
use futures_util::{StreamExt, stream};
use tokio::sync::mpsc;
use tokio::time::Instant;
use tracing::warn;

use super::Deployment;
use super::catalog::DatabaseListing;
use super::oplog_reads::SCAN_LIMIT;
use super::server::Server;
use crate::code::Code;
use crate::config::{SearchOutcome, Settings, Unmatched};
use crate::event::{Collection, Filter, Namespace, Pattern};
use crate::failure::{Failure, Result, Subject};
use crate::route::{NameKind, Purpose, UnconfirmedPattern, nearest_name};
use crate::runtime::retrying;

const LISTINGS_AT_ONCE: usize = 8;

/// How long the start waits for the warnings. If the listing takes longer, they are logged while the stream runs.
const START_WAIT: Duration = Duration::from_secs(2);

pub struct Inventory {
    /// All collections in the included databases, watched or not. Views and time series are among them.
    collections: Vec<Collection>,
    /// The databases in which the account has some privilege.
    permitted: BTreeSet<String>,
    /// All databases, or `None` if the account may not list them.
    databases: Option<BTreeSet<String>>,
    /// The included databases whose collections the account may not list.
    unlisted: BTreeSet<String>,
}

/// Warns of a misspelt `--include` and of time series. Neither gives events, so either would look like an idle
/// database.
pub async fn warn_of_idle_includes(deployment: &Deployment, filter: &Filter) {
    let (default_server, filter) = (deployment.default_server().await, filter.clone());
    let warn = tokio::spawn(async move {
        let take = async { Inventory::take(&default_server?, &filter).await };
        match take.await {
            Ok(inventory) => {
                let includes = filter.include.iter().filter_map(|it| inventory.lint_pattern("--include", it));
                for idle in includes.chain(inventory.left_out_time_series(&filter)) {
                    let Subject { ns, pattern, .. } = idle.subject();
                    warn!(code = %idle.code, ns, pattern, "{}; {}", idle.cause, idle.fix);
                }
            }
            Err(failure) => {
                warn!(
                    code = %Code::PatternUnconfirmed,
                    "cannot look for misspelt patterns and for time series: {}",
                    failure.cause
                )
            }
        }
    });
    drop(tokio::time::timeout(START_WAIT, warn).await);
}

impl Deployment {
    /// The inventory of the databases that `filter` includes.
    pub async fn inventory(&self, filter: &Filter) -> Result<Inventory> {
        Inventory::take(&self.default_server().await?, filter).await
    }

    /// See [`Settings::resolve_names`]. With `retries_outage`, the call waits until an unreachable deployment is back.
    pub async fn resolve_names(
        self: &Arc<Self>,
        settings: &mut Settings,
        retries_outage: bool,
    ) -> Result<()> {
        let in_question = Filter { include: settings.patterns_in_question(), ..Filter::default() };
        if in_question.include.is_empty() {
            settings.resolve_names(&|_| None)?;
        } else {
            let inventory = retrying(retries_outage, || self.inventory(&in_question)).await?;
            settings.resolve_names(&|pattern| inventory.has_match(pattern))?;
        }
        Arc::clone(self).search_on_request(&mut settings.unmatched);
        Ok(())
    }

    /// The task ends when the settings are dropped.
    fn search_on_request(self: Arc<Self>, unmatched: &mut Unmatched) {
        let (shared, (searcher, mut requests)) = (unmatched.clone(), mpsc::unbounded_channel());
        unmatched.searcher = Some(searcher);
        tokio::spawn(async move {
            while let Some(unconfirmed) = requests.recv().await {
                shared.record_search(&unconfirmed, retrying(true, || self.search_for(&unconfirmed)).await);
            }
        });
    }

    /// Whether the pattern matches a collection now, as far as the account can tell. A complete listing decides. The
    /// oplog is searched only without one, because the oplog also shows names that no longer exist.
    pub async fn search_for(&self, unconfirmed: &UnconfirmedPattern) -> Result<SearchOutcome> {
        let (pattern, default_server) = (&unconfirmed.pattern, self.default_server().await?);
        let only_this = Filter { include: vec![pattern.clone()], ..Filter::default() };
        let inventory = Inventory::take(&default_server, &only_this).await?;
        if inventory.confirms(unconfirmed) {
            return Ok(SearchOutcome::Exists);
        }
        if inventory.covers(Some(pattern)) {
            return Ok(SearchOutcome::NotListed);
        }
        for database in &inventory.unlisted {
            let names = default_server.authorized_collections(database).await?;
            let database = Namespace::parse(database.as_bytes());
            if names.iter().any(|name| pattern.matches(database.collection(name.as_bytes()))) {
                return Ok(SearchOutcome::Exists);
            }
        }
        if !self.reads_oplog() {
            return Ok(SearchOutcome::NotVisible);
        }
        for shard in &self.topology().await?.shards {
            let search = async { has_logged(&shard.replica_set.primary_preferred().await?, pattern).await };
            if search.await.map_err(|failure| shard.explain(failure))? {
                return Ok(SearchOutcome::Exists);
            }
        }
        Ok(SearchOutcome::NotInOplog)
    }
}

impl Inventory {
    async fn take(server: &Server, filter: &Filter) -> Result<Self> {
        let names = |listing| server.databases_if_permitted(listing, server.timeout());
        let permitted = BTreeSet::from_iter(names(DatabaseListing::Authorized).await?.unwrap_or_default());
        let databases = names(DatabaseListing::All).await?.map(BTreeSet::from_iter);
        let included = filter.without_excludes();
        let mut wanted = databases.clone().unwrap_or_else(|| permitted.clone());
        wanted.retain(|database| included.watches(Namespace::parse(database.as_bytes())));
        if databases.is_none() {
            wanted.extend(filter.include.iter().filter_map(Pattern::database).map(str::to_owned));
        }

        let list = |database: String| async move {
            (server.collections_if_permitted(&database, doc! {}).await, database)
        };
        let mut listings = stream::iter(wanted).map(list).buffered(LISTINGS_AT_ONCE);
        let (mut collections, mut unlisted) = (Vec::new(), BTreeSet::new());
        while let Some((listing, database)) = listings.next().await {
            match listing? {
                Some(listed) => collections.extend(listed),
                None => drop(unlisted.insert(database)),
            }
        }
        collections.retain(|collection| Filter::default().watches(collection.namespace()));
        collections.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(Self { collections, permitted, databases, unlisted })
    }

    /// The collections whose changes `filter` would publish.
    pub fn watched<'a>(&'a self, filter: &'a Filter) -> impl Iterator<Item = &'a Collection> {
        self.collections.iter().filter(|it| it.holds_documents() && filter.watches(it.namespace()))
    }

    /// A warning that names the time series which `filter` would watch if they were ordinary collections.
    pub fn left_out_time_series(&self, filter: &Filter) -> Option<Failure> {
        let left_out =
            self.collections.iter().filter(|it| it.is_time_series() && filter.watches(it.namespace()));
        let names = Vec::from_iter(left_out.map(|it| it.namespace().to_string()));
        (!names.is_empty()).then(|| {
            Failure::usage(
                Code::TimeSeriesSkipped,
                format!("time series have no change events, so these are left out: {}", names.join(", ")),
                "copy their measurements in another way; --exclude them to end this warning",
            )
        })
    }

    /// Whether `pattern` matches a collection that exists, or `None` if the account may not see.
    pub fn has_match(&self, pattern: &Pattern) -> Option<bool> {
        if self.collections.iter().any(|it| it.holds_documents() && pattern.matches(it.namespace())) {
            return Some(true);
        }
        // If the account has privileges in `shop` but none in `shop,crm`, the latter is a mistyped list and not a
        // database.
        let is_list_of_permitted = pattern.database().is_some_and(|name| {
            !self.has_privileges_in(name) && name.split(',').any(|item| self.has_privileges_in(item.trim()))
        });
        (self.covers(Some(pattern)) || is_list_of_permitted).then_some(false)
    }

    /// Whether the pattern matches something that it can be meant for. A rule for a view would hide nothing.
    pub fn confirms(&self, UnconfirmedPattern { purpose, pattern, .. }: &UnconfirmedPattern) -> bool {
        let mut matching = self.collections.iter().filter(|it| pattern.matches(it.namespace()));
        matching.any(|it| it.holds_documents() || *purpose == Purpose::Exclusion)
    }

    /// Whether it is known that `pattern` matches nothing, not even a view or a time series.
    pub fn rules_out(&self, pattern: &Pattern) -> bool {
        self.covers(Some(pattern)) && !self.collections.iter().any(|it| pattern.matches(it.namespace()))
    }

    /// Whether the inventory has every included collection that `pattern` can match. `None` stands for all collections.
    pub fn covers(&self, pattern: Option<&Pattern>) -> bool {
        let filter = Filter { include: Vec::from_iter(pattern.cloned()), ..Filter::default() };
        (self.databases.is_some() || pattern.is_some_and(|pattern| pattern.database().is_some()))
            && !self.unlisted.iter().any(|database| filter.watches(Namespace::parse(database.as_bytes())))
    }

    pub fn has_privileges_in(&self, database: &str) -> bool {
        self.permitted.contains(database)
    }

    /// Why `pattern` seems to be a mistake, if it does. `setting` says where it was given.
    pub fn lint_pattern(&self, setting: &str, pattern: &Pattern) -> Option<Failure> {
        let text = pattern.as_str();
        let matching = || self.collections.iter().filter(|it| pattern.matches(it.namespace()));
        // A time series is excluded to end the warning that it is left out.
        if matching().any(|it| it.holds_documents() || (it.is_time_series() && setting == "--exclude")) {
            return None;
        }
        if self.covers(Some(pattern)) && matching().next().is_some() {
            return Some(
                Failure::usage(
                    Code::PatternUnpublishable,
                    format!(
                        "{setting} {text:?} matches only views or time series, which have no change events"
                    ),
                    "name an ordinary collection",
                )
                .with_pattern(text),
            );
        }
        let hint = self.nearest(pattern).map(|name| format!("did you mean {name:?}?"));
        let which = match (self.covers(Some(pattern)), &hint) {
            (true, _) => "exists",
            (false, Some(_)) => "this account may list",
            (false, None) => return None,
        };
        Some(
            Failure::usage(
                Code::PatternUnmatched,
                format!("{setting} {text:?} matches no collection that {which}"),
                hint.unwrap_or_else(|| {
                    "check its spelling and case, unless the collection is yet to come".to_owned()
                }),
            )
            .with_pattern(text),
        )
    }

    /// A correction of the pattern: of its database if no such database exists, and otherwise of its collection.
    fn nearest(&self, pattern: &Pattern) -> Option<String> {
        let (database, collection) = pattern.as_str().split_once('.')?;
        let databases = self.databases.as_ref().unwrap_or(&self.permitted);
        let names = || self.collections.iter().filter_map(|it| it.name.split_once('.'));
        if databases.contains(database) {
            let siblings = names().filter(|(other, _)| *other == database).map(|(_, name)| name);
            return nearest_name(NameKind::Namespace, collection, siblings)
                .map(|name| format!("{database}.{name}"));
        }
        let candidates =
            databases.iter().filter(|name| Filter::default().watches(Namespace::parse(name.as_bytes())));
        nearest_name(NameKind::Namespace, database, candidates.map(String::as_str))
            .map(|name| format!("{name}.{collection}"))
    }
}

/// Whether the oplog names a collection that `pattern` matches. The search starts at the newest entry, so it is long
/// only for a collection that is absent or idle. A long search cannot be told from a hung connection, so the time limit
/// starts short and grows.
async fn has_logged(server: &Server, pattern: &Pattern) -> Result<bool> {
    let operation = operations_on(pattern);
    let find = doc! {
        "filter": { "$or": [&operation, { "o.applyOps": { "$elemMatch": &operation }, "op": "c" }] },
        "sort": { "$natural": -1 },
        "projection": { "ts": 1 },
    };
    let mut limit = 2 * server.timeout();
    loop {
        let began = Instant::now();
        match server.find_entry(limit, find.clone()).await {
            Err(_) if began.elapsed() >= limit && limit < SCAN_LIMIT => limit = SCAN_LIMIT.min(4 * limit),
            found => return Ok(found?.is_some()),
        }
    }
}

/// A condition for the writes to a collection that `pattern` matches, and for the commands that give it its name.
fn operations_on(pattern: &Pattern) -> Document {
    let expression = |glob: &str, star: &str| {
        String::from_iter(glob.chars().map(|sign| match sign {
            '*' => star.to_owned(),
            _ if sign.is_ascii_punctuation() => format!("\\{sign}"),
            _ => sign.to_string(),
        }))
    };
    let (db, coll) = pattern.as_str().split_once('.').unwrap_or_default();
    let (db, coll) =
        (format!(r"(?!(?:admin|config|local)\.){}", expression(db, "[^.]*")), expression(coll, ".*"));
    let anchored = |expression: &str| doc! { "$regex": format!(r"^{expression}\z"), "$options": "s" };
    let name = anchored(&format!(r"{db}\.{coll}"));
    doc! { "$or": [
        { "op": { "$ne": "c" }, "ns": &name },
        { "op": "c", "o.to": &name },
        { "op": "c", "o.create": anchored(&coll), "ns": anchored(&format!(r"{db}\.\$cmd")) },
    ] }
}
