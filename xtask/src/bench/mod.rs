//! The benchmark. docs/performance.md has its method and its latest figures.

mod backlog;
mod bare_producer;
mod catch_up;
mod change_stream;
mod chart;
mod compare;
mod compression;
mod delay;
mod distance;
mod far;
mod freeze;
mod idle;
mod large_scan;
mod latency;
mod many_collections;
mod memory;
mod merge;
mod mix;
mod other_connectors;
mod pool;
mod race;
mod raw_reads;
mod report;
mod rows;
mod shards;
mod snapshot;
mod socket;
mod spread;
mod stages;
mod sweep;
mod topics;
mod workloads;

use std::path::PathBuf;

use anyhow::Result;
use clap::ValueEnum;
use xtask::daemon::Optail;

use self::report::Report;

const MEGABYTE: f64 = 1e6;

#[derive(clap::Args)]
pub struct Options {
    /// By default, all
    sections: Vec<Section>,
    /// Thousands of changes in the backlog; the other sizes follow from it
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(i64).range(100..))]
    thousands: i64,
    /// Draw the rates of catch-up and snapshot into this SVG file
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    /// Instead of the sections, race this build against another binary of optail, in catch-up and snapshots
    #[arg(long, value_name = "BINARY", conflicts_with_all = ["sections", "chart"])]
    beside: Option<PathBuf>,
    /// Measure this binary of optail, instead of building one
    #[arg(long, value_name = "BINARY")]
    pub binary: Option<PathBuf>,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
enum Section {
    /// Catch-up to stdout, beside the raw reads and Debezium
    Stdout,
    /// Catch-up to Kafka, beside a bare producer and the other connectors
    Kafka,
    /// The CPU time of each stage of the pipeline
    Stages,
    /// Catch-up to Kafka with each codec
    Compression,
    /// Catch-up on single writes, on insertMany and on transactions
    Writes,
    /// Catch-up on small and large documents
    Sizes,
    /// Catch-up, lookups and snapshots with MongoDB or Kafka at a round trip of 40 ms
    Far,
    /// 500 new topics, and a snapshot of 100 small collections at a round trip of 40 ms
    Collections,
    /// Catch-up through the change stream, near and at a round trip of 40 ms
    ChangeStream,
    /// Rows and Avro to Kafka, beside bare documents and Debezium with Avro
    Rows,
    /// A snapshot to stdout beside a raw scan and Debezium, and then five times the documents
    Snapshot,
    /// A snapshot to Kafka, beside catch-up
    SnapshotToKafka,
    /// Both scans of a collection that is ten times the server's cache
    LargeScan,
    /// A snapshot to Kafka and the sweep after a drop, and then ten times the documents
    Sweep,
    /// The delay of an event at 2,000 writes a second
    Latency,
    /// CPU while nothing happens, and the time from a start to the first event
    Idle,
    /// Memory at ten times the backlog
    Growth,
    /// Catch-up on three members against one
    Members,
    /// The delay of an event while a member is frozen
    Freeze,
    /// Memory while the sink is blocked
    Memory,
    /// Two shards beside mongos's change stream, the delay with one idle, and the memory on several
    Shards,
    /// The merge alone, on simulated shards
    Merge,
    /// A pool's spread, its pauses on a drain and on a kill, and its costs
    Pool,
}

pub fn run(optail: &Optail, options: &Options) -> Result<()> {
    let (report, changes) = (&mut Report::default(), options.thousands * 1000);
    if let Some(binary) = &options.beside {
        compare::run(optail, &Optail::new(binary.canonicalize()?)?, changes, report)?;
        return report.verdict();
    }
    let sections = if options.sections.is_empty() { Section::value_variants() } else { &options.sections };
    for section in sections {
        println!("== {section:?}");
        let outcome = match section {
            Section::Stdout => catch_up::to_stdout(optail, changes, report),
            Section::Kafka => catch_up::to_kafka(optail, changes, report),
            Section::Stages => stages::run(optail, changes),
            Section::Compression => compression::run(optail, changes),
            Section::Writes => workloads::ways_of_writing(optail, changes / 2, report),
            Section::Sizes => workloads::sizes_of_document(optail, changes),
            Section::Far => far::run(optail, changes, report),
            Section::Collections => many_collections::run(optail, report),
            Section::ChangeStream => change_stream::run(optail, changes / 2, report),
            Section::Rows => rows::run(optail, changes, report),
            Section::Snapshot => snapshot::to_stdout(optail, changes, report),
            Section::SnapshotToKafka => snapshot::to_kafka(optail, changes, report),
            Section::LargeScan => large_scan::run(optail, 5 * changes),
            Section::Sweep => sweep::run(optail, changes / 2, report),
            Section::Latency => latency::run(optail, report),
            Section::Idle => idle::run(optail, report),
            Section::Growth => catch_up::at_ten_times_the_size(optail, changes / 2, report),
            Section::Members => catch_up::on_three_members(optail, changes / 2, report),
            Section::Freeze => freeze::run(optail, report),
            Section::Memory => memory::run(optail, report),
            Section::Shards => shards::run(optail, changes / 2, report),
            Section::Merge => merge::run(report),
            Section::Pool => pool::run(optail, changes, report),
        };
        // A run is long, so one section's failure should not cost the others.
        if let Err(error) = outcome {
            println!("FAILED: {error:#}");
            report.missed.push(format!("all of {section:?}, which failed"));
        }
        if let Some(file) = &options.chart {
            std::fs::write(file, chart::svg(&report.panels)?)?;
        }
    }
    report.verdict()
}
