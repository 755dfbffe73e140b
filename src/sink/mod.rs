//! Where events go: the `Output` seam, the records that cross it, and stdout. Kafka's output is in `kafka/`.

mod metadata_route;
mod outbox_names;
mod outbox_route;
mod output;
mod published;
mod records;
mod routes;
mod schema_log;
mod stdout;

pub use self::metadata_route::MetadataRoute;
pub use self::output::{OpenedOutput, Output, SendError, Sink};
pub use self::published::{
    AgeNote, ConsumedRecord, EndOffsets, PartitionCounts, PlacementNote, PublishedTopics, ReadBack,
    TopicState, Visit, checkpoint_topic_deleted,
};
pub use self::records::{Destination, Extras, Record, Records, TopicUse};
pub use self::routes::{Route, Routes};
pub use self::schema_log::{Access, SchemaLog};
pub use self::stdout::{StdoutOutput, StdoutSink};
