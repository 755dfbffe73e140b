//! How a producer batches and compresses records, where `--kafka-option` does not say.

use rdkafka::ClientConfig;

use crate::kafka::client::Clients;
use crate::runtime::RoundTrip;

/// Each pair is for near brokers and for far ones. An idempotent producer has at most five batches on their way to a
/// broker, so only larger batches can fill a long round trip. A topic's limit lowers their size.
const BATCH_BYTES: [usize; 2] = [1_000_000, 4_000_000];
/// Unconfirmed records are held up to this size.
const WINDOW_BYTES: [usize; 2] = [8 << 20, 22 << 20];
/// Each commit waits this long for its last batches. A backlog fills its batches anyway, while earlier ones are under way.
const LINGER_MILLIS: [usize; 2] = [1, 5];

/// It is no slower than no compression, takes the least CPU time of the codecs, and saves most of the network and the disk.
const DEFAULT_CODEC: &str = "lz4";

#[derive(Debug, Clone, Copy)]
pub struct Batching {
    /// A record at least this large is sent in a batch of its own.
    pub batch_bytes: usize,
    /// False if the user has chosen a codec, or once a broker has refused optail's.
    pub has_default_codec: bool,
}

impl Batching {
    pub fn new(clients: &Clients) -> Self {
        let bytes = |key| chosen(clients, &[key])?.parse().ok();
        let batch_bytes = bytes("batch.size").unwrap_or(clients.round_trip.scale(BATCH_BYTES));
        Self {
            batch_bytes: batch_bytes.min(bytes("message.max.bytes").unwrap_or(usize::MAX)),
            has_default_codec: chosen_codec(clients).is_none(),
        }
    }

    pub fn apply(self, clients: &Clients, config: &mut ClientConfig) {
        config.set("batch.size", self.batch_bytes.to_string());
        if self.has_default_codec {
            config.set("compression.type", DEFAULT_CODEC);
        }
        if chosen(clients, &["linger.ms", "queue.buffering.max.ms"]).is_none() {
            config.set("linger.ms", clients.round_trip.scale(LINGER_MILLIS).to_string());
        }
    }
}

/// For a topic whose limit cannot be read, and so may be Kafka's default.
pub fn batch_bytes_for_unknown_limit(clients: &Clients) -> usize {
    Batching::new(&Clients { round_trip: RoundTrip::default(), ..clients.clone() }).batch_bytes
}

pub fn window_bytes(clients: &Clients) -> usize {
    clients.round_trip.scale(WINDOW_BYTES)
}

/// Whether only the broker can tell if a record fits its topic. Users may choose a codec to make large records fit. Under
/// the default codec a record must fit uncompressed, so that its fate does not depend on how well it compresses.
pub fn leaves_size_to_broker(clients: &Clients) -> bool {
    chosen_codec(clients).is_some_and(|codec| codec != "none")
}

fn chosen_codec(clients: &Clients) -> Option<&str> {
    chosen(clients, &["compression.type", "compression.codec"])
}

/// librdkafka has several names for one setting, and takes that of a topic with the prefix `topic.` too.
fn chosen<'c>(clients: &'c Clients, names: &[&str]) -> Option<&'c str> {
    let mut options = clients.settings.client_options.iter();
    options
        .find(|(key, _)| names.contains(&key.trim_start_matches("topic.")))
        .map(|(_, value)| value.as_str())
}
