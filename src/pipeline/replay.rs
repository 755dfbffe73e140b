//! The same pipeline over a dumped oplog. It reads no server, and keeps no checkpoint.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use tracing::{info, warn};

use super::outlet::Outlet;
use super::read::{Reader, Sources};
use super::{blocking, deliver, queue};
use crate::admin::Progress;
use crate::checkpoint::{Checkpoint, SetIdentity, Standing};
use crate::code::Code;
use crate::config::{Settings, Start, Until};
use crate::dump::{Dump, Spool, TemporaryCollections};
use crate::event::{Namespace, Position, Timestamp};
use crate::failure::{Failure, Result, Severity};
use crate::raw::{Document, Value};
use crate::sink::Output;

pub async fn replay(mut settings: Settings, file: &Path) -> Result<()> {
    let mut dump = Dump::open(file)?;
    let progress = Arc::new(Progress::default());
    let (kafka, counters) = (settings.kafka.clone(), Arc::clone(&progress));
    let sink = blocking(move || Output::reach(kafka, counters)?.open_without_checkpoint()).await?;
    let first = dump.next_batch()?;
    // Servers logged the hash `h` in every entry until 4.4.
    let has_hash = |(_, bytes): &(_, Vec<u8>)| Document::new(bytes).is_ok_and(|it| it.at(b"h").is_some());
    settings.decoder.filter.is_before_4_4 = first.first().is_some_and(has_hash);
    let (sender, receiver) = queue::bounded();
    let counters = Arc::clone(&progress);
    let mut delivery =
        std::pin::pin!(blocking(
            move || deliver::deliver(sink, &receiver, &counters, |sink, _| sink.commit(&[]))
        ));

    let start = match settings.from {
        Some(Start::At(cut)) => cut.position,
        _ => Position::Time { ts: Timestamp::ZERO },
    };
    let until = if let Some(Until::At(ts)) = settings.until { Some(ts) } else { None };
    let unnamed = SetIdentity { name: String::new(), id: None };
    let outlet = Outlet::new(
        &settings,
        &progress,
        sender,
        vec![Standing::new(unnamed, None, start)],
        Checkpoint::default(),
    );
    let (census, mut reader) =
        (Census::new(&settings, file), Reader::new(&settings, &progress, outlet, until));
    reader.temporary = Some(TemporaryCollections::default());
    tokio::select! {
        read = read_all(dump, first, start, census, reader) => delivery.await.and(read).map_err(without_a_server)?,
        delivered = &mut delivery => delivered?,
    }
    info!(code = %Code::ReplayComplete, "replayed; {progress}");
    Ok(())
}

async fn read_all(
    mut dump: Dump,
    first: Vec<(Timestamp, Vec<u8>)>,
    start: Position,
    mut census: Census<'_>,
    mut reader: Reader<'_>,
) -> Result<()> {
    let (mut spool, mut first) = (Spool::default(), Some(first));
    let mut from = Some(start.ts()).filter(|&from| from != Timestamp::ZERO);
    while !reader.is_done() {
        let batch = first.take().map_or_else(|| dump.next_batch(), Ok)?;
        let Some(&(through, _)) = batch.last() else { break };
        if let Some(from) = from.take().filter(|&from| from < batch[0].0) {
            warn!(
                code = %Code::DumpStartsLate,
                "--from is {from}, but the dump begins only at {}",
                batch[0].0
            );
        }
        census.note(&batch);
        let entries = || batch.iter().map(|(_, bytes)| Ok(Document::new(bytes)?));
        entries().flatten().try_for_each(|entry| spool.keep_if_part(entry))?;
        let sources = Sources { chains: std::slice::from_ref(&spool), archive: None };
        reader.read(entries().map(|entry| (0, entry)), through, [(0, through)], &sources).await?;
    }
    Ok(())
}

/// Takes the place of a listing: it shows which rules and exclusions match a collection in the dump.
struct Census<'a> {
    settings: &'a Settings,
    /// The dump, until it has been read ahead. A pipe cannot be.
    file: Option<&'a Path>,
    seen: HashSet<Vec<u8>>,
}

impl<'a> Census<'a> {
    fn new(settings: &'a Settings, file: &'a Path) -> Self {
        Self {
            settings,
            file: Some(file).filter(|file| *file != Path::new("-") && file.is_file()),
            seen: HashSet::new(),
        }
    }

    /// Reads the whole dump ahead only if an event of this batch could otherwise stop the replay.
    fn note(&mut self, batch: &[(Timestamp, Vec<u8>)]) {
        let Settings { rules, unmatched, decoder, .. } = self.settings;
        let is_doubted = |name: &Vec<u8>| {
            let namespace = Namespace::parse(name);
            decoder.filter.watches(namespace) && !unmatched.doubts_about(namespace, rules).is_empty()
        };
        let has_doubts = self.note_names(batch).iter().any(is_doubted);
        // Damage ends the reading ahead. The replay reports it, after it has published what comes before.
        let Some(Ok(mut dump)) = self.file.take_if(|_| has_doubts).map(Dump::open) else { return };
        while !unmatched.is_empty()
            && let Some(batch) = dump.next_batch().ok().filter(|batch| !batch.is_empty())
        {
            self.note_names(&batch);
        }
    }

    /// Returns those that are new.
    fn note_names(&mut self, batch: &[(Timestamp, Vec<u8>)]) -> Vec<Vec<u8>> {
        let (unmatched, mut new) = (&self.settings.unmatched, Vec::new());
        if unmatched.is_empty() {
            return new;
        }
        for entry in batch.iter().flat_map(|(_, bytes)| Document::new(bytes)) {
            let parts = entry.at(b"o.applyOps").and_then(Value::as_array);
            let parts = parts.into_iter().flat_map(|parts| parts.fields().flatten());
            let operations = parts.filter_map(|(_, part)| part.as_document()).chain([entry]);
            new.extend(operations.filter_map(collection_of).filter(|name| self.seen.insert(name.clone())));
        }
        for name in &new {
            unmatched.note(Namespace::parse(name));
        }
        new
    }
}

/// The full name of the collection that an operation writes to, creates, or gives a new name.
fn collection_of(operation: Document<'_>) -> Option<Vec<u8>> {
    let text = |path: &[u8]| operation.at(path).and_then(Value::as_text);
    let namespace = text(b"ns")?;
    let Some(database) = namespace.strip_suffix(b".$cmd") else { return Some(namespace.to_vec()) };
    let created = text(b"o.create").map(|name| [database, b".", name].concat());
    created.or_else(|| text(b"o.to").map(<[u8]>::to_vec))
}

/// The usual ways out of lost history need a server and a checkpoint.
fn without_a_server(failure: Failure) -> Failure {
    let fix = "give a dump that begins earlier, or go on without those changes with --on-history-lost skip";
    if failure.severity == Severity::Gap { Failure { fix: fix.to_owned(), ..failure } } else { failure }
}
