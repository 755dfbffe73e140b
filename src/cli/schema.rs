//! `optail schema`.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::sync::Arc;

use clap::Args;
use serde_json::{Value, json};
use tokio::task::block_in_place;
use tracing::{info, warn};

use super::help;
use crate::code::Code;
use crate::config::{Flags, Format, PatternList, Settings};
use crate::event::{Filter, Namespace, Pattern};
use crate::failure::{Failure, Result};
use crate::format::row::{self, RowSchema};
use crate::kafka::{Brokers, KafkaCluster};
use crate::mongo::Deployment;
use crate::runtime::retrying;
use crate::schema::{self, Forecast, SchemaCatalog, Subject};
use crate::sink::{Access, Route};
use crate::source::live::reach_any;

#[derive(Args)]
#[command(after_help = help::SCHEMA_EXAMPLES, mut_args = help::show_only(&[
    "collections", "sql", "avro", "config", "name", "state_dir", "uri", "kafka", "schema_registry",
]))]
pub struct Arguments {
    /// db or db.coll; * is a wildcard
    #[arg(value_name = "NS", required = true)]
    collections: Vec<PatternList>,

    /// Print it as CREATE TABLE, for PostgreSQL or DuckDB
    #[arg(long, conflicts_with = "avro")]
    sql: bool,

    /// Print the Avro schemas of key and value, each as a registry takes it
    #[arg(long)]
    avro: bool,

    #[command(flatten)]
    _flags: Flags,
}

impl Arguments {
    /// Only rows have columns, so the command needs no `--format`. Debezium's records have Avro schemas too.
    pub fn settings(&self, mut flags: Flags) -> Result<Settings> {
        if flags.format == Format::Debezium && !self.avro {
            let cause = "--format debezium has no columns, as it keeps each document in one string";
            return Err(Failure::usage(Code::SettingsConflict, cause, "give --format row, or --avro"));
        }
        if flags.format == Format::ChangeEvent {
            flags.format = Format::Row;
        }
        Settings::new(flags)
    }
}

pub async fn print(mut settings: Settings, arguments: Arguments) -> Result<()> {
    let deployment = Arc::new(retrying(false, || reach_any(&settings)).await?);
    deployment.resolve_names(&mut settings, false).await?;
    let connect = async || {
        block_in_place(|| settings.kafka.clone().map(|it| Brokers::connect(it, Arc::default())).transpose())
    };
    let read_back = retrying(false, connect).await?.map(|kafka| kafka.read_back());
    let catalog = SchemaCatalog::new(&settings, read_back.as_deref(), Access::ReadOnly);
    let mut tables = Vec::<(Route, RowSchema)>::new();
    for (name, exists) in choose(&settings, &deployment, &arguments.collections).await? {
        let route = Route::new(&settings, Namespace::parse(name.as_bytes()));
        let schema = match settings.format {
            Format::Row => {
                schema::visible(&route.plan, &row_schema(&route, exists, &catalog, &deployment).await?)
            }
            _ => RowSchema::default(),
        };
        // Collections that share a topic share its table.
        let topic = route.destination.unique_name();
        match tables.iter_mut().find(|(other, _)| other.destination.unique_name() == topic) {
            Some((_, shared)) if arguments.sql => shared.extend(&schema.columns),
            _ => tables.push((route, schema)),
        }
    }
    tables.iter().try_for_each(|(route, schema)| {
        let text = block_in_place(|| describe(&settings, &arguments, &catalog, route, schema))?;
        writeln!(io::stdout(), "{text}").map_err(Failure::of_stdout)
    })
}

/// Their names, and whether they exist. One that is named in full may have only a stored schema, or a rule's columns.
async fn choose(
    settings: &Settings,
    deployment: &Deployment,
    lists: &[PatternList],
) -> Result<BTreeMap<String, bool>> {
    let in_question =
        lists.iter().flat_map(|list| list.in_question().into_iter().chain(list.items().iter().cloned()));
    let in_question = Filter { include: in_question.collect(), ..Filter::default() };
    let (inventory, mut chosen) =
        (retrying(false, || deployment.inventory(&in_question)).await?, BTreeMap::new());
    for pattern in lists.iter().flat_map(|list| list.resolve(&|it: &Pattern| inventory.has_match(it))) {
        let (name, filter) = (pattern.as_str(), &settings.decoder.filter);
        let found = Vec::from_iter(inventory.watched(filter).filter(|it| pattern.matches(it.namespace())));
        if found.is_empty() && (name.contains('*') || !filter.watches(Namespace::parse(name.as_bytes()))) {
            return Err(unmatched(name));
        }
        chosen.extend(found.is_empty().then(|| (name.to_owned(), false)));
        chosen.extend(found.into_iter().map(|it| (it.name.clone(), true)));
    }
    Ok(chosen)
}

async fn row_schema(
    route: &Route,
    exists: bool,
    catalog: &SchemaCatalog,
    deployment: &Deployment,
) -> Result<RowSchema> {
    let Forecast { is_stored, schema } = retrying(false, || Forecast::of(route, catalog, deployment)).await?;
    let (namespace, ns) = (route.namespace(), &route.destination.namespace);
    if !is_stored && !exists && schema.columns.is_empty() {
        return Err(unmatched(ns));
    }
    if !is_stored {
        info!(
            code = %Code::SchemaForecast,
            ns,
            "the stream has written no row of {namespace}, so this is what its rules, its validator and a sample suggest"
        );
    }
    Ok(schema)
}

fn describe(
    settings: &Settings,
    arguments: &Arguments,
    catalog: &SchemaCatalog,
    route: &Route,
    schema: &RowSchema,
) -> Result<String> {
    if arguments.avro {
        let subjects = catalog.subjects(route, schema)?.into_iter();
        let line =
            |Subject { name, schema }| json!({ "subject": name, "schema": schema.to_string() }).to_string();
        return Ok(Vec::from_iter(subjects.map(line)).join("\n"));
    }
    let topic = catalog.topic_of(route)?;
    if arguments.sql {
        if topic.len() > row::MAX_NAME_BYTES {
            warn!(
                code = %Code::TableNameTooLong,
                topic,
                "PostgreSQL cuts a table's name to {} bytes, and topic {topic} has more; give {} a shorter topic in a rule",
                row::MAX_NAME_BYTES,
                route.namespace()
            );
        }
        return Ok(row::create_table(schema, &topic, settings.rows_name_their_collection()));
    }
    let columns =
        schema.columns.iter().map(|it| json!({ "name": it.name(), "type": it.kind, "field": it.path }));
    let columns = Value::from_iter(columns);
    Ok(format!(
        "{:#}",
        json!({ "namespace": route.destination.namespace, "topic": topic, "ids": schema.ids, "columns": columns })
    ))
}

fn unmatched(pattern: &str) -> Failure {
    let cause = format!("{pattern:?} matches no collection that is watched");
    Failure::usage(Code::PatternUnmatched, cause, "check the name, --uri, --include and --exclude")
}
