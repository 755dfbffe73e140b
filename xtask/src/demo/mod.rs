//! Short demonstrations on throwaway servers.

mod events;
mod narration;
mod table;

use anyhow::Result;
use xtask::daemon::Optail;

#[derive(clap::Args)]
pub struct Options {
    /// Publish to a throwaway Kafka broker
    #[arg(long)]
    kafka: bool,
    /// Read a cluster of two shards, and move a chunk and a document between them
    #[arg(long)]
    sharded: bool,
    /// Keep a PostgreSQL table equal to a collection, through Kafka Connect and a schema registry
    #[arg(long, conflicts_with_all = ["kafka", "sharded"])]
    sql: bool,
}

pub fn run(optail: Optail, Options { kafka, sharded, sql }: Options) -> Result<()> {
    if sql { table::run(optail) } else { events::run(optail, kafka, sharded) }
}
