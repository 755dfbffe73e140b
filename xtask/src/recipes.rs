//! The recipes of docs/tables.md, read from the page itself, so that what is run is what users are shown.

use anyhow::{Context, Result};

use crate::connectors::{Connect, Properties};
use crate::servers::{Broker, PostgreSql, Registry};

const PAGE: &str = include_str!("../../docs/tables.md");

/// The first block of code in this language below the heading.
pub fn code_block(heading: &str, language: &str) -> Result<&'static str> {
    let (_, section) =
        PAGE.split_once(&format!("\n## {heading}\n")).with_context(|| format!("no heading {heading}"))?;
    let (_, code) =
        section.split_once(&format!("```{language}\n")).with_context(|| format!("no {language} block"))?;
    Ok(code.split_once("```").context("the block has no end")?.0)
}

/// The recipe for PostgreSQL on throwaway servers, for the stream of one database whose name is also the stream's.
pub struct PostgreSqlRecipe<'a> {
    pub name: &'a str,
    pub broker: &'a Broker,
    pub registry: &'a Registry,
    pub postgresql: &'a PostgreSql,
}

impl PostgreSqlRecipe<'_> {
    /// Those of `optail run`.
    pub fn flags(&self) -> Result<Vec<String>> {
        let command = self.on_these_servers(code_block("PostgreSQL", "sh")?);
        let flags =
            command.strip_prefix("optail run").context("the recipe does not begin with optail run")?;
        Ok(flags.split_whitespace().filter(|&word| word != "\\").map(str::to_owned).collect())
    }

    pub fn connector(&self) -> Result<Properties> {
        Ok(serde_json::from_str(&self.on_these_servers(code_block("PostgreSQL", "json")?))?)
    }

    /// The connector has the stream's name.
    pub fn start_sink(&self) -> Result<Connect> {
        let worker = Connect::with_jdbc_sink(self.broker)?;
        worker.add(self.name, &self.connector()?).map(|()| worker)
    }

    fn on_these_servers(&self, code: &str) -> String {
        code.replace("http://localhost:8080/apis/ccompat/v6", &self.registry.url())
            .replace("http://localhost:8080/apis/registry/v2", &self.registry.own_url())
            .replace("localhost:9092", &self.broker.address())
            .replace("localhost:5432", &self.postgresql.address())
            .replace("shop", self.name)
    }
}
