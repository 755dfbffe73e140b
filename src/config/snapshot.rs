use clap::builder::BoolishValueParser;
use clap::{ArgAction, Args, value_parser};

use crate::runtime::RoundTrip;
use crate::state::ScanChoice;

#[derive(Debug, Clone, Copy, Args)]
#[command(next_help_heading = "Snapshots")]
pub struct SnapshotSettings {
    /// How a snapshot reads a collection
    #[arg(long = "snapshot-scan", value_name = "SCAN", value_enum, ignore_case = true)]
    #[arg(default_value_t = ScanChoice::Auto)]
    pub scan: ScanChoice,

    /// The most reads, and so collections, that snapshots have under way at once [default: 4, or up to 16 if MongoDB is far
    /// away]
    #[arg(long = "snapshot-parallelism", value_name = "N", value_parser = value_parser!(u8).range(1..=32))]
    pub parallelism: Option<u8>,

    /// The most documents that snapshots read in a second [default: no limit]
    #[arg(long = "snapshot-rate", value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub rate: Option<u32>,

    /// Publish a snapshotBegin and a snapshotEnd event for each collection, on every partition
    #[arg(long = "snapshot-markers", value_name = "BOOL", action = ArgAction::Set, default_value_t = false)]
    #[arg(num_args = 0..=1, default_missing_value = "true", value_parser = BoolishValueParser::new())]
    #[arg(hide_possible_values = true, hide_default_value = true)]
    pub markers: bool,
}

impl SnapshotSettings {
    /// Reads of a distant server spend most of their time on the network, so more of them load it no more.
    pub fn reads_at_once(&self, round_trip: RoundTrip) -> usize {
        self.parallelism.map_or_else(|| round_trip.scale([4, 16]), usize::from)
    }
}
