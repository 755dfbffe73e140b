//! The same loop over a dumped oplog. It reads no server, and keeps no checkpoint.

use std::path::Path;
use std::sync::Arc;

use tokio::sync::mpsc;
use tracing::info;

use super::connect::connect_kafka;
use crate::code::Code;
use crate::config::{Settings, Start, Until};
use crate::event::{Position, Timestamp};
use crate::failure::{Failure, Result};
use crate::kafka::KafkaCluster;
use crate::pipeline::{
    Checkpoints, CollationCheck, Exit, SchemaResolver, SessionStart, SinkWriter, Standalone, run_session,
};
use crate::raw::Document;
use crate::runtime::Shutdown;
use crate::schema::{SchemaCatalog, SessionSchemas};
use crate::sink::{Access, Sink, StdoutSink};
use crate::source::dump::{Dump, DumpSource};
use crate::state::{Checkpoint, SetIdentity, ShardPosition};
use crate::telemetry::Progress;

pub async fn replay(mut settings: Settings, file: &Path) -> Result<()> {
    let (mut dump, progress) = (Dump::open(file)?, Arc::new(Progress::default()));
    let kafka = connect_kafka(settings.kafka.clone(), &progress).await?;
    let first = dump.next_batch()?;
    // Servers logged the hash `h` in every entry until 4.4.
    let has_hash = |(_, bytes): &(_, Vec<u8>)| Document::new(bytes).is_ok_and(|it| it.at(b"h").is_some());
    settings.decoder.filter.is_before_4_4 = first.first().is_some_and(has_hash);

    let position = match settings.from {
        Some(Start::At(start)) => start.position,
        _ => Position::Time { ts: Timestamp::ZERO },
    };
    let unnamed = SetIdentity { name: String::new(), id: None };
    let checkpoint = Checkpoint::default().at(&[ShardPosition::new(unnamed, None, position)]);
    let until = if let Some(Until::At(ts)) = settings.until { Some(ts) } else { None };
    let settings = Arc::new(settings);
    let source = DumpSource::new(&settings, file, dump, first, checkpoint.resume_point());
    let read_back = kafka.as_ref().map(KafkaCluster::read_back);
    let catalog = Arc::new(SchemaCatalog::new(&settings, read_back.as_deref(), Access::ReadWrite));
    let faults = progress.activity.faults.clone();
    let resolver = SchemaResolver::new(SessionSchemas {
        settings: Arc::clone(&settings),
        catalog,
        collections: None,
        faults,
    });
    let collations = CollationCheck::default();
    let start =
        SessionStart { source, snapshotter: None, sweeper: None, resolver, collations, checkpoint, until };
    match kafka {
        // It writes no claim and fences nobody, so it does not disturb a daemon of the same name.
        Some(kafka) => publish(&settings, &progress, kafka.sink(None).await?, start).await?,
        None => publish(&settings, &progress, StdoutSink::open()?, start).await?,
    }
    info!(code = %Code::ReplayComplete, "replayed; {progress}");
    Ok(())
}

async fn publish(
    settings: &Settings,
    progress: &Arc<Progress>,
    sink: impl Sink,
    start: SessionStart<DumpSource<'_>>,
) -> Result<()> {
    let ((_never_used, shutdown), (_, no_requests)) = (Shutdown::on_request(), mpsc::channel(1));
    let writer = SinkWriter::new(sink, Checkpoints::Discarded, Arc::clone(progress));
    match run_session(settings, progress, &mut Standalone::new(no_requests), writer, start, &shutdown)
        .await
        .outcome?
    {
        Exit::Restart => Err(Failure::transient(
            Code::TopicPartitionsDiffer,
            "partitions were added to a topic during the replay",
            "replay the dump again",
        )),
        Exit::Stopped | Exit::ShardFinished => Ok(()),
    }
}
