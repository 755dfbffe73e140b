//! Patterns that match nothing, and time series. None is a failure, since the collection may be yet to come.

use super::Report;
use super::report::{counted, listed};
use crate::code::Code;
use crate::config::Settings;
use crate::event::Namespace;
use crate::mongo::Inventory;

pub fn examine(settings: &Settings, inventory: &Inventory, report: &mut Report) {
    let filter = &settings.decoder.filter;
    let included = filter.without_excludes();
    let includes = filter.include.iter().map(|pattern| ("--include", pattern));
    let excludes = filter.exclude.iter().map(|pattern| ("--exclude", pattern));
    let rules = settings.rules.list.iter().map(|rule| ("the rule for", &rule.collections));
    for (setting, pattern) in includes.chain(excludes).chain(rules) {
        // The inventory knows nothing of databases that are not included.
        if pattern.database().is_some_and(|database| !included.watches(Namespace::parse(database.as_bytes())))
        {
            let cause = format!("{setting} {:?} matches nothing that is included", pattern.as_str());
            report.warn(Code::PatternUnmatched, &cause, "check its spelling and case, or remove it");
        } else if let Some(lint) = inventory.lint_pattern(setting, pattern) {
            report.warn(lint.code, &lint.cause, &lint.fix);
        }
    }

    for unconfirmed in
        settings.unmatched.patterns(|unconfirmed| !inventory.covers(Some(&unconfirmed.pattern)))
    {
        report.warn(
            Code::PatternUnconfirmed,
            &format!(
                "optail cannot list collections to confirm {unconfirmed}, so the stream stops at a collection with nearly \
                 that name, unless the oplog still shows one that the pattern matches"
            ),
            "grant `listCollections` (and `listDatabases` for a * in a database's name), or give each such \
             collection a [[rule]] with nothing but its `collection`",
        );
    }

    if let Some(left_out) = inventory.left_out_time_series(filter) {
        report.warn(left_out.code, &left_out.cause, &left_out.fix);
    }

    let watched = Vec::from_iter(inventory.watched(filter).map(|collection| collection.name.as_str()));
    let is_fully_listed = match &filter.include[..] {
        [] => inventory.covers(None),
        patterns => patterns.iter().all(|pattern| inventory.covers(Some(pattern))),
    };
    if !watched.is_empty() {
        report.ok(&format!(
            "the stream watches {}: {}",
            counted(watched.len(), "collection"),
            listed(&watched)
        ));
    }
    if !is_fully_listed {
        report.warn(
            Code::MongodbUnauthorized,
            "this account may not list all that is watched, so patterns, pre-images and topics are checked only in part",
            "none is needed to stream; for a full check, grant it `listCollections`, and `listDatabases` unless every \
             --include names its database",
        );
    } else if watched.is_empty() {
        report.warn(
            Code::NothingWatched,
            "the stream watches no collection that exists, so it would publish nothing yet",
            "check --uri, --include and --exclude",
        );
    }
}
