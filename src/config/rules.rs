//! The `[[rule]]` tables of the settings file. Every key is checked, because a misspelt one could leak a field.

use std::str::FromStr;
use std::sync::Arc;

use clap::ValueEnum;
use toml::{Table, Value};

use super::keys::{InvalidValue, normalised, suggestion};
use super::{columns, filter, outbox, rename, rule_conflicts, selection};
use crate::code::Code;
use crate::event::Change;
use crate::failure::{Failure, Result};
use crate::format::row::Column;
use crate::route::{FieldPath, Partitioning, RecordValue, Rename, Renaming, Rule};

const KEYS: [&str; 16] = [
    "collection",
    "topic",
    "operations",
    "keep",
    "drop",
    "hash",
    "partition-by",
    "broadcast",
    "tombstones",
    "value",
    "columns",
    "flatten",
    "where",
    "collation",
    "rename",
    "outbox",
];

const NOT_FOR_AN_OUTBOX: [&str; 8] =
    ["topic", "operations", "partition-by", "broadcast", "tombstones", "value", "columns", "flatten"];

pub fn parse(tables: Value, file: &str) -> Result<Vec<Rule>> {
    // Deserializing the tables would turn a filter's dates into strings.
    let tables = tables.as_array().and_then(|it| it.iter().map(|it| it.as_table().cloned()).collect());
    let tables: Vec<Table> = tables.ok_or_else(|| {
        Failure::usage(
            Code::RuleInvalid,
            format!("\"rule\" in {file} has the wrong shape"),
            "start each rule with a line [[rule]]",
        )
    })?;
    let rule = |(table, number)| Fields::new(table, format!("rule {number} in {file}"))?.rule();
    let rules = tables.into_iter().zip(1..).map(rule).collect::<Result<Vec<_>>>()?;
    rule_conflicts::check(&rules).map(|()| rules)
}

struct Fields {
    table: Table,
    origin: String,
}

impl Fields {
    fn new(written: Table, origin: String) -> Result<Self> {
        let mut table = Table::new();
        for (key, value) in written {
            let name = normalised(&key);
            if !KEYS.contains(&name.as_str()) {
                let otherwise = || {
                    format!("a rule takes {}; other settings stand above the first [[rule]]", KEYS.join(", "))
                };
                let fix = suggestion(&name, KEYS.into_iter()).unwrap_or_else(otherwise);
                return Err(Failure::usage(
                    Code::SettingUnknown,
                    format!("{key:?} of {origin} is not a setting"),
                    fix,
                ));
            }
            if table.insert(name, value).is_some() {
                return Err(Failure::usage(
                    Code::SettingDuplicated,
                    format!("{key:?} of {origin} is set twice, in two spellings"),
                    "remove one",
                ));
            }
        }
        Ok(Self { table, origin })
    }

    fn rule(&self) -> Result<Rule> {
        let collections = self.one("collection", |text| selection::pattern(one_plain_name(text)?))?;
        let partitioning = match (self.one("partition-by", parsed)?, self.switch("broadcast")?) {
            (Some(_), Some(true)) => {
                return Err(self.invalid("broadcast", "is set beside partition-by", "keep one"));
            }
            (Some(field), _) => Some(Partitioning::ByField(field)),
            (None, broadcast) => {
                broadcast.map(|on| if on { Partitioning::Everywhere } else { Partitioning::ByKey })
            }
        };
        let outbox = self.table_of("outbox", outbox::outbox)?.map(|outbox| outbox.map(Arc::new));
        if let Some(Some(_)) = outbox
            && let Some(key) = NOT_FOR_AN_OUTBOX.into_iter().find(|&key| self.table.contains_key(key))
        {
            let fix = "remove it: an outbox's own options decide what is published, and where";
            return Err(self.invalid(key, "is set beside outbox", fix));
        }
        let (columns, renames) =
            (self.table_of("columns", columns::columns)?, self.table_of("rename", rename::renames)?);
        let renames = renames.unwrap_or_default();
        self.check_columns_are_published(columns.as_deref().unwrap_or_default(), &renames)?;
        let simple = |name: &str| match name.eq_ignore_ascii_case("simple") {
            true => Ok(()),
            false => Err("write \"simple\": optail compares strings only byte by byte".to_owned()),
        };
        Ok(Rule {
            columns,
            renames,
            outbox,
            filter: self.table_of("where", |it| {
                filter::filter(it).map_err(|fix| InvalidValue::new("is refused", fix))
            })?,
            has_simple_collation: self.one("collation", simple)?.is_some(),
            flatten: self.list("flatten", columns::flattened_path)?,
            collections: collections.ok_or_else(|| {
                self.invalid("collection", "is missing", "add collection = \"db.coll\"; * is a wildcard")
            })?,
            topic: self.one("topic", str::parse)?,
            operations: self.list("operations", operation)?,
            keep: self.list("keep", parsed)?,
            drop: self.list("drop", outside_the_key)?.unwrap_or_default(),
            hash: self.list("hash", outside_the_key)?.unwrap_or_default(),
            partitioning,
            tombstones: self.switch("tombstones")?,
            value: self.one("value", |text| {
                RecordValue::from_str(text, true).map_err(|_| "write event or document".to_owned())
            })?,
        })
    }

    fn check_columns_are_published(&self, columns: &[Column], renames: &[Rename]) -> Result<()> {
        let Some(renaming) = Renaming::new(renames.iter()) else { return Ok(()) };
        let is_published = |path: &&String| renaming.published_path(&renaming.stored_path(path)) == **path;
        columns.iter().map(|column| &column.path).find(|path| !is_published(path)).map_or(Ok(()), |path| {
            let fix = format!("write {:?}: columns go by the published names", renaming.published_path(path));
            Err(self.invalid("columns", &format!("has {path:?}, which is renamed"), &fix))
        })
    }

    fn table_of<T>(&self, key: &str, parse: impl Fn(&Value) -> Result<T, InvalidValue>) -> Result<Option<T>> {
        self.table.get(key).map(parse).transpose().map_err(|it| self.invalid(key, &it.problem, &it.fix))
    }

    fn switch(&self, key: &str) -> Result<Option<bool>> {
        let truth = |value: &Value| {
            value.as_bool().ok_or_else(|| self.invalid(key, "has the wrong shape", "write true or false"))
        };
        self.table.get(key).map(truth).transpose()
    }

    fn one<T>(&self, key: &str, parse: impl Fn(&str) -> Result<T, String>) -> Result<Option<T>> {
        self.table.get(key).map(|value| self.item(key, value, &parse)).transpose()
    }

    fn list<T>(&self, key: &str, parse: impl Fn(&str) -> Result<T, String>) -> Result<Option<Vec<T>>> {
        let items = |value: &Value| {
            let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            items.iter().map(|item| self.item(key, item, &parse)).collect()
        };
        self.table.get(key).map(items).transpose()
    }

    fn item<T>(&self, key: &str, value: &Value, parse: impl Fn(&str) -> Result<T, String>) -> Result<T> {
        let text =
            value.as_str().ok_or_else(|| self.invalid(key, "has the wrong shape", "write text in quotes"))?;
        parse(text).map_err(|fix| self.invalid(key, &format!("cannot be {text:?}"), &fix))
    }

    fn invalid(&self, key: &str, problem: &str, fix: &str) -> Failure {
        Failure::usage(Code::RuleInvalid, format!("{key:?} of {} {problem}", self.origin), fix)
    }
}

fn parsed(text: &str) -> Result<FieldPath, String> {
    Ok(FieldPath::from_str(one_plain_name(text)?)?)
}

/// A list in one string, or a regular expression, would match nothing and so hide nothing.
fn one_plain_name(text: &str) -> Result<&str, String> {
    if text.contains([',', '\\']) || text.trim() != text {
        return Err(
            "write one name, with no comma, backslash or space around it: it is no regular expression. Several fields are a list, \
                    [\"a\", \"b\"], and several collections take a rule each, or a *"
                .into(),
        );
    }
    Ok(text)
}

fn outside_the_key(text: &str) -> Result<FieldPath, String> {
    match parsed(text)? {
        path if path.hides_id() => {
            Err("remove it: that is in the document key, by which consumers tell documents apart".into())
        }
        path => Ok(path),
    }
}

fn operation(text: &str) -> Result<&'static str, String> {
    let known = Change::OPERATIONS.into_iter().find(|known| known.eq_ignore_ascii_case(text));
    known.ok_or_else(|| format!("choose from {}", Change::OPERATIONS.join(", ")))
}
