//! What a change stream is opened on, and the part of the filter that the server can safely apply.

use std::collections::BTreeSet;
use std::fmt;

use bson::{Bson, Document, Regex, doc};

use crate::event::{Filter, Namespace, Pattern};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Target {
    Deployment,
    Database(String),
    /// Only for an account that may not watch the whole database. It shows no `dropDatabase`.
    Collection {
        database: String,
        name: String,
    },
}

impl Target {
    /// One for each database that the filter names, so that the account needs no privilege in any other.
    pub fn covering(filter: &Filter) -> Vec<Self> {
        let named: Option<BTreeSet<_>> = filter.include.iter().map(Pattern::database).collect();
        let Some(mut named) = named.filter(|named| !named.is_empty()) else { return vec![Self::Deployment] };
        let is_watched = |database: &&str| filter.watches(Namespace::parse(database.as_bytes()));
        // A stream that watches nothing still needs a cursor, to move its checkpoint.
        if named.iter().any(is_watched) {
            named.retain(is_watched);
        }
        named.into_iter().map(|database| Self::Database(database.to_owned())).collect()
    }

    /// The collections that cover as much of the filter as this database does, if the filter names each in full.
    pub fn narrowed(&self, filter: &Filter) -> Option<Vec<Self>> {
        let Self::Database(database) = self else { return None };
        let names: BTreeSet<_> = self.collection_globs(&filter.include).collect();
        let collection = |name: &str| {
            (!name.contains('*'))
                .then(|| Self::Collection { database: database.clone(), name: name.to_owned() })
        };
        names.into_iter().map(collection).collect()
    }

    /// See [`Filter::has_as_list`].
    pub fn spells_list_in(&self, filter: &Filter) -> bool {
        match self {
            Self::Deployment => false,
            Self::Database(database) => filter.has_as_list(database),
            Self::Collection { database, name } => filter.has_as_list(&format!("{database}.{name}")),
        }
    }

    pub fn covers(&self, namespace: Namespace<'_>) -> bool {
        match self {
            Self::Deployment => true,
            Self::Database(database) => namespace.db == database.as_bytes(),
            Self::Collection { database, name } => {
                namespace == Namespace::parse(database.as_bytes()).collection(name.as_bytes())
            }
        }
    }

    pub fn database(&self) -> &str {
        match self {
            Self::Deployment => "admin",
            Self::Database(database) | Self::Collection { database, .. } => database,
        }
    }

    /// The argument of the command `aggregate`.
    pub fn aggregated(&self) -> Bson {
        if let Self::Collection { name, .. } = self { name.into() } else { 1.into() }
    }

    /// A condition that every event for the filter meets, or `None` if there is no useful one. The server may send too
    /// much but never too little, and the decoder filters again.
    pub fn condition(&self, filter: &Filter) -> Option<Document> {
        let condition_for = |pattern: &Pattern| {
            let (database, collection) = pattern.as_str().split_once('.').unwrap_or_default();
            let mut condition = Document::new();
            condition.extend(name_condition("ns.db", database).filter(|_| *self == Self::Deployment));
            condition.extend(name_condition("ns.coll", collection));
            condition
        };
        let [included, excluded] = [&filter.include, &filter.exclude].map(|patterns| {
            Vec::from_iter(patterns.iter().filter(|it| self.may_hold(it)).map(condition_for))
        });
        let mut writes = Document::new();
        for (operator, conditions) in [("$or", included), ("$nor", excluded)] {
            if !conditions.is_empty() && !conditions.iter().any(Document::is_empty) {
                writes.insert(operator, conditions);
            }
        }
        // A rename matters at its target too, and the drop of a database names no collection.
        let others = ["rename", "dropDatabase"].map(|operation| doc! { "operationType": operation });
        let is_useful = !writes.is_empty() && !matches!(self, Self::Collection { .. });
        is_useful.then(|| doc! { "$or": Vec::from_iter([writes].into_iter().chain(others)) })
    }

    fn may_hold(&self, pattern: &Pattern) -> bool {
        *self == Self::Deployment || pattern.database() == Some(self.database())
    }

    fn collection_globs<'a>(&self, patterns: &'a [Pattern]) -> impl Iterator<Item = &'a str> {
        patterns.iter().filter(|it| self.may_hold(it)).filter_map(|it| Some(it.as_str().split_once('.')?.1))
    }
}

/// `None` if every name matches. It uses no `$in`, which the shared tiers of Atlas refuse for a namespace.
fn name_condition(field: &str, glob: &str) -> Option<(String, Bson)> {
    let expression = String::from_iter(glob.chars().map(|sign| match sign {
        '*' => ".*".to_owned(),
        _ if sign.is_ascii() && !sign.is_ascii_alphanumeric() => format!(r"\x{:02x}", sign as u8),
        _ => sign.to_string(),
    }));
    let value = match glob.contains('*') {
        _ if glob.bytes().all(|byte| byte == b'*') => return None,
        true => {
            Regex { pattern: format!(r"(?s)^{expression}\z").try_into().ok()?, options: "".try_into().ok()? }
                .into()
        }
        false => glob.into(),
    };
    Some((field.to_owned(), value))
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Deployment => f.write_str("all databases"),
            Self::Database(database) => write!(f, "the database {database:?}"),
            Self::Collection { database, name } => write!(f, "{:?}", format!("{database}.{name}")),
        }
    }
}
