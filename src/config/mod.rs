//! Settings: gathered from flags, variables and a file, and checked before anything connects.

mod flags;
mod kafka;
mod layers;
mod moment;
mod secret;
mod uri;

use std::path::PathBuf;

use mongodb::options::ConnectionString;
use tracing::warn;

pub use flags::{Delivery, Flags, OnHistoryLost};
pub use kafka::KafkaSettings;
pub use layers::gather;
pub use moment::{Start, Until};

use crate::failure::{Failure, Result};
use crate::format::JsonMode;
use crate::oplog::Decoder;
use crate::order::Follow;
use crate::route::Filter;

/// It holds secrets, so it has no `Debug`.
pub struct Settings {
    pub name: String,
    pub state_dir: PathBuf,
    pub uri: ConnectionString,
    pub follow: Follow,
    pub from: Option<Start>,
    pub until: Option<Until>,
    pub on_history_lost: OnHistoryLost,
    pub decoder: Decoder,
    pub json: JsonMode,
    /// `None` for stdout.
    pub kafka: Option<KafkaSettings>,
}

impl Settings {
    pub fn new(flags: Flags) -> Result<Self> {
        let password = secret::read("password", flags.password.as_deref(), flags.password_file.as_deref())?;
        Ok(Self {
            uri: uri::parse(&flags.uri, flags.username.as_deref(), password.as_deref())?,
            kafka: KafkaSettings::new(&flags.name, flags.kafka)?,
            decoder: Decoder {
                filter: checked(Filter { include: flags.include, exclude: flags.exclude })?,
                ddl: flags.ddl,
            },
            name: flags.name,
            state_dir: flags.state_dir,
            follow: flags.follow,
            from: flags.from,
            until: flags.until,
            on_history_lost: flags.on_history_lost,
            json: flags.json,
        })
    }
}

fn checked(filter: Filter) -> Result<Filter> {
    if let Some(pattern) = filter.include.iter().find(|pattern| pattern.is_internal()) {
        return Err(Failure::usage(
            format!("--include {:?} can match nothing that is published", pattern.as_str()),
            "name user data: like a change stream, optail leaves out admin, config, local and system.* collections",
        ));
    }
    for pattern in
        filter.include.iter().chain(&filter.exclude).filter(|pattern| pattern.as_str().contains(','))
    {
        warn!(
            "{:?} is one pattern, for a name with a comma in it; repeat the flag to give several",
            pattern.as_str()
        );
    }
    Ok(filter)
}
