//! Settings: gathered from flags, variables and a file, and checked before anything connects.

mod conflicts;
mod flags;
mod images;
mod kafka;
mod layers;
mod moment;
mod rules;
mod secret;
mod snapshot;
mod terms;
mod uri;

use std::path::PathBuf;

use tracing::warn;

#[cfg(test)]
pub use flags::KafkaFlags;
pub use flags::{DEFAULT_NAME, Delivery, Flags, Format, LogFormat, OnHistoryLost, PoolMode};
pub use images::{FullDocument, ImageSettings, OnMissingImage};
pub use kafka::KafkaSettings;
pub use layers::gather;
pub use moment::{Start, Until};
pub use snapshot::SnapshotSettings;
pub use terms::Terms;
pub use uri::Login;

use crate::event::Filter;
use crate::failure::{Failure, Result};
use crate::format::JsonMode;
use crate::format::debezium::Schemas;
use crate::format::key::RecordKey;
use crate::oplog::Decoder;
use crate::order::Follow;
use crate::route::{HashKey, RecordValue, Rules, Topics};

const DEFAULT_TOPIC: &str = "{name}.{db}.{coll}";

/// It holds secrets, so it has no `Debug`.
pub struct Settings {
    pub name: String,
    pub state_dir: PathBuf,
    pub http: Option<String>,
    pub login: Login,
    pub follow: Follow,
    pub from: Option<Start>,
    pub until: Option<Until>,
    pub on_history_lost: OnHistoryLost,
    pub decoder: Decoder,
    pub images: ImageSettings,
    pub snapshot: SnapshotSettings,
    pub rules: Rules,
    pub format: Format,
    pub json: JsonMode,
    pub schemas: Schemas,
    pub key: RecordKey,
    pub key_is_chosen: bool,
    /// Without Kafka too, as Debezium's schemas are named after them.
    pub topics: Topics,
    /// `None` for stdout.
    pub kafka: Option<KafkaSettings>,
}

impl Settings {
    pub fn new(flags: Flags) -> Result<Self> {
        let login = Login::new(&flags)?;
        let hash_key = secret::read("hash-key", flags.hash_key.as_deref(), flags.hash_key_file.as_deref())?;
        let debezium = flags.format == Format::Debezium;
        let (tombstones, value, template) =
            (flags.kafka.tombstones, flags.kafka.value, flags.kafka.topic.clone());
        let key = flags.kafka.key;
        let kafka = KafkaSettings::new(&flags.name, flags.kafka)?;
        let settings = Self {
            login,
            key: key.unwrap_or(RecordKey::Id),
            key_is_chosen: key.is_some(),
            decoder: Decoder {
                filter: checked(Filter { include: flags.include, exclude: flags.exclude })?,
                ddl: flags.ddl,
            },
            images: ImageSettings {
                full_document: flags.full_document.unwrap_or(if debezium {
                    FullDocument::Lookup
                } else {
                    FullDocument::Off
                }),
                before: flags.before,
                on_missing: flags.on_missing_image,
            },
            rules: Rules {
                list: flags.rules,
                hash_key: hash_key.as_deref().filter(|key| !key.is_empty()).map(HashKey::new),
                tombstones: tombstones.unwrap_or(debezium),
                value: value.unwrap_or(RecordValue::Event),
            },
            topics: Topics {
                stream_name: flags.name.clone(),
                template: template
                    .unwrap_or_else(|| DEFAULT_TOPIC.parse().expect("the default template is valid")),
                reserved: kafka.iter().flat_map(KafkaSettings::reserved_topics).collect(),
                like_debezium: debezium,
            },
            kafka,
            name: flags.name,
            state_dir: flags.state_dir,
            http: flags.http,
            follow: flags.follow,
            from: flags.from,
            until: flags.until,
            on_history_lost: flags.on_history_lost,
            snapshot: flags.snapshot,
            format: flags.format,
            json: flags.json,
            schemas: flags.schemas,
        };
        settings.check().map(|()| settings)
    }

    pub fn pool_mode(&self) -> PoolMode {
        self.kafka.as_ref().and_then(|kafka| kafka.pool).map_or(PoolMode::Off, |pool| pool.mode)
    }

    /// There is no server, so no format looks documents up by default.
    pub fn for_replay(mut flags: Flags) -> Result<Self> {
        flags.full_document.get_or_insert(FullDocument::Off);
        let settings = Self::new(flags)?;
        settings.check_for_replay().map(|()| settings)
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
