//! Settings: gathered from flags, variables and a file, and checked before anything connects.

mod columns;
mod conflicts;
mod file;
mod filter;
mod flags;
mod given;
mod images;
mod kafka;
mod keys;
mod layers;
mod outbox;
mod pool_settings;
mod registry;
mod rename;
mod rule_conflicts;
mod rules;
mod secret;
mod selection;
mod settings;
mod snapshot;
mod start;
mod unmatched;
mod uri;

pub use self::flags::{
    DEFAULT_NAME, Delivery, Encoding, Flags, Format, LogFormat, OnDrop, OnHistoryLost, PoolMode, SourceChoice,
};
pub use self::given::GivenSettings;
pub use self::images::{FullDocument, ImageSettings, OnMissingImage};
pub use self::kafka::{KafkaSettings, OAuthBearer};
pub use self::layers::gather;
pub use self::pool_settings::PoolSettings;
pub use self::registry::RegistrySettings;
pub use self::selection::PatternList;
pub use self::settings::{Framing, Settings};
pub use self::snapshot::SnapshotSettings;
pub use self::start::{Start, Until};
pub use self::unmatched::{SearchOutcome, Unmatched};
pub use self::uri::ConnectionSettings;

#[cfg(test)]
pub use flags::KafkaFlags;
