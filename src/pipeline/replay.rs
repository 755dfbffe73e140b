//! The same pipeline over a dumped oplog. It reads no server, and keeps no checkpoint.

use std::path::Path;
use std::sync::Arc;

use tracing::{info, warn};

use super::outlet::Outlet;
use super::read::{Reader, Sources};
use super::{blocking, deliver, queue};
use crate::admin::Progress;
use crate::checkpoint::{Checkpoint, SetIdentity, Standing};
use crate::config::{Settings, Start, Until};
use crate::dump::{Dump, Spool};
use crate::event::{Position, Timestamp};
use crate::failure::{Failure, Result, Severity};
use crate::raw::Document;
use crate::sink::Output;

pub async fn replay(settings: Settings, file: &Path) -> Result<()> {
    let dump = Dump::open(file)?;
    let progress = Arc::new(Progress::default());
    let (kafka, counters) = (settings.kafka.clone(), Arc::clone(&progress));
    let sink = blocking(move || Output::reach(kafka, counters)?.open_without_checkpoint()).await?;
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
    tokio::select! {
        read = read_all(dump, start, Reader::new(&settings, &progress, outlet, until)) => delivery.await.and(read).map_err(without_a_server)?,
        delivered = &mut delivery => delivered?,
    }
    info!("replayed; {progress}");
    Ok(())
}

async fn read_all(mut dump: Dump, start: Position, mut reader: Reader<'_>) -> Result<()> {
    let mut spool = Spool::default();
    let mut from = Some(start.ts()).filter(|&from| from != Timestamp::ZERO);
    while !reader.is_done() {
        let batch = dump.next_batch()?;
        let Some(&(through, _)) = batch.last() else { break };
        if let Some(from) = from.take().filter(|&from| from < batch[0].0) {
            warn!("--from is {from}, but the dump begins only at {}", batch[0].0);
        }
        let entries = || batch.iter().map(|(_, bytes)| Ok(Document::new(bytes)?));
        entries().flatten().try_for_each(|entry| spool.keep_if_part(entry))?;
        let sources = Sources { chains: std::slice::from_ref(&spool), archive: None };
        reader.read(entries().map(|entry| (0, entry)), through, [(0, through)], &sources).await?;
    }
    Ok(())
}

/// The usual ways out of lost history need a server and a checkpoint.
fn without_a_server(failure: Failure) -> Failure {
    let fix = "give a dump that begins earlier, or leave that transaction out with --on-history-lost skip";
    if failure.severity == Severity::Gap { Failure { fix: fix.to_owned(), ..failure } } else { failure }
}
