//! Shares the encoding of a backlog among threads, with its order kept.
//!
//! Events are cut into runs. The runs of one wave are encoded side by side, each into a buffer of its own, and the
//! caller waits for them all. So events can go on borrowing from the server's replies, and a wave bounds memory.

use std::num::NonZero;
use std::sync::LazyLock;

use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

use super::encode::{Encoded, Encoder, Publication};
use crate::raw::STACK_BYTES;
use crate::sink::Records;

/// Small enough to be still in the CPU's cache when the sink takes it.
pub const RUN_BYTES: usize = 256 << 10;
const WAVE_BYTES: usize = 8 * RUN_BYTES;

/// With more, the threads would only wait for the one that decodes.
const MAX_THREADS: usize = 4;

/// Started by the first backlog. Without it, the caller does all the work.
static THREADS: LazyLock<Option<ThreadPool>> = LazyLock::new(|| {
    let count = std::thread::available_parallelism().map_or(1, NonZero::get).min(MAX_THREADS);
    let builder = ThreadPoolBuilder::new().num_threads(count).stack_size(STACK_BYTES);
    (count > 1).then(|| builder.thread_name(|_| "encode".to_owned()).build().ok()).flatten()
});

/// Encodes the next wave, and takes it off `events`. Its first run is added to `open`.
pub fn encode_next<'a>(
    encoder: &Encoder,
    events: &mut &[Publication<'a>],
    mut open: Records,
) -> Vec<Encoded<'a>> {
    let (mut runs, mut wave_bytes) = (Vec::new(), 0);
    while !events.is_empty() && wave_bytes < WAVE_BYTES {
        let (run, bytes) = next_run(events);
        wave_bytes += bytes;
        let mut records = std::mem::take(&mut open);
        // JSON is somewhat larger than BSON.
        records.bytes.reserve(bytes + bytes / 4);
        runs.push((run, records));
    }
    let encode = |(run, records)| encoder.encode(run, records);
    match (runs.len() > 1).then(|| THREADS.as_ref()).flatten() {
        Some(threads) => threads.install(|| runs.into_par_iter().map(encode).collect()),
        None => runs.into_iter().map(encode).collect(),
    }
}

/// With its weight.
fn next_run<'s, 'a>(events: &mut &'s [Publication<'a>]) -> (&'s [Publication<'a>], usize) {
    let (mut count, mut bytes) = (0, 0);
    for weight in events.iter().map(Publication::weight) {
        if count > 0 && bytes + weight > RUN_BYTES {
            break;
        }
        (count, bytes) = (count + 1, bytes + weight);
    }
    let run;
    (run, *events) = events.split_at(count);
    (run, bytes)
}

#[cfg(test)]
mod tests {
    use bson::doc;
    use clap::{Args, Command, FromArgMatches};

    use super::*;
    use crate::config::{Flags, Settings};
    use crate::event::{Change, Commit, DocumentKey, Event, EventId, Namespace, Timestamp};
    use crate::pipeline::Routes;
    use crate::raw::Document;
    use crate::testing::bytes;

    #[test]
    fn a_wave_is_bounded_even_if_the_events_are_all_key() {
        let matches = Flags::augment_args(Command::new("optail")).get_matches_from(["optail"]);
        let settings = Settings::new(Flags::from_arg_matches(&matches).unwrap()).unwrap();
        let (key, namespace) = (bytes(&doc! { "_id": "k".repeat(20_000) }), Namespace::parse(b"db.items"));
        let event = Event {
            id: EventId::of_change(Timestamp::ZERO, 0, 0),
            commit: Commit { ts: Timestamp::ZERO, wall_millis: None, transaction: None },
            namespace,
            change: Change::Delete { key: DocumentKey::Fields(Document::new(&key).unwrap()) },
        };
        let route = Routes::new(&settings).get(namespace);
        let events = Vec::from_iter((0..1000).map(|_| Publication::new(&event, &route)));
        let mut rest = events.as_slice();
        let wave = encode_next(&Encoder::new(&settings), &mut rest, Records::default());
        let parts = || wave.iter().flat_map(|run| &run.parts);
        assert!(parts().map(|part| part.bytes.len()).sum::<usize>() <= WAVE_BYTES);
        assert_eq!(parts().map(|part| part.events).sum::<u64>(), (events.len() - rest.len()) as u64);
    }
}
