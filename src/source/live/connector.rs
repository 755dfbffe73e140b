//! Opens the source that is chosen, from a checkpoint that either source may have written.
//!
//! On a replica set both sources have the same positions. On a cluster they order the events of one time differently,
//! and agree only between two times. So a checkpoint within a time is first taken to the next watermark by the source
//! that wrote it. If the oplogs can no longer be read, the change stream starts at the beginning of that time. The
//! oplog never takes over so: its ids sort before the change stream's, and consumers would drop new events as repeats.
//!
//! With at-least-once delivery, a crash may have left events beyond the checkpoint. Consumers tell their repeats by ids,
//! which differ between the sources of a cluster. So there the old source goes on until it is surely past them.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use tracing::{info, warn};

use super::choice::{Choice, SourceKind};
use super::source::{EitherSource, Handover, LiveSource};
use super::sources::{Sources, unfinished_time};
use crate::code::Code;
use crate::config::{Settings, Start};
use crate::event::{GlobalPosition, MONGOS, NO_SHARD, Position, Timestamp};
use crate::failure::Result;
use crate::mongo::{Deployment, Server, Shard};
use crate::runtime::Retries;
use crate::snapshot::Collections;
use crate::source::connector::{Connector, Located, OpenedSource, SourceOptions};
use crate::source::oplog::OplogConnector;
use crate::state::{Checkpoint, ShardAddress, ShardPosition};

/// A change stream knows when a move was first published, and the oplog source needs to know when it was prepared.
const PREPARE_TO_COMMIT_SECONDS: u32 = 15;
/// How long the source that wrote the checkpoint is waited for. It may be behind a firewall for good.
const LONGEST_OUTAGE: Duration = Duration::from_secs(60);

pub struct LiveConnector(Arc<Sources>);

/// Calls a method of the connector of this kind.
macro_rules! of_kind {
    ($sources:expr, $kind:expr, $connector:ident => $call:expr) => {
        match $kind {
            SourceKind::Oplog => {
                let $connector = $sources.oplog().await?;
                $call.await
            }
            SourceKind::ChangeStream => {
                let $connector = $sources.change_stream().await?;
                $call.await
            }
        }
    };
}

impl LiveConnector {
    /// Fails if the change stream is chosen, and cannot be read with these settings.
    pub async fn new(settings: Arc<Settings>, deployment: Arc<Deployment>, choice: Choice) -> Result<Self> {
        let sources = Sources::new(settings, deployment, choice.clone());
        if choice.kind == SourceKind::ChangeStream {
            sources.change_stream().await.map_err(|failure| choice.explain(failure))?;
        }
        Ok(Self(Arc::new(sources)))
    }

    pub fn settings(&self) -> &Settings {
        &self.0.settings
    }

    pub fn choice(&self) -> Choice {
        self.0.choice()
    }

    /// As the source that is read now reaches it.
    pub fn current_deployment(&self) -> &Deployment {
        match (self.kind(), self.0.connected()) {
            (SourceKind::ChangeStream, (_, Some(change_stream))) => change_stream.deployment(),
            _ => &self.0.deployment,
        }
    }

    /// The shards whose oplogs are being read, and whose connections the status can share.
    pub fn open_shards(&self) -> Vec<Shard> {
        self.0.connected().0.map(OplogConnector::open_shards).unwrap_or_default()
    }

    fn kind(&self) -> SourceKind {
        self.choice().kind
    }

    /// `None` on a replica set, where both sources have the same positions.
    fn writer_of(checkpoint: &Checkpoint) -> Option<SourceKind> {
        match checkpoint.is_through_mongos() {
            true => Some(SourceKind::ChangeStream),
            false => checkpoint.is_in_shards().then_some(SourceKind::Oplog),
        }
    }

    /// The source that has given events of the time that this position lies within, if only it knows which.
    fn source_within(start: GlobalPosition) -> Option<SourceKind> {
        match start.shard {
            _ if !start.position.names_entry() => None,
            NO_SHARD => None,
            MONGOS => Some(SourceKind::ChangeStream),
            _ => Some(SourceKind::Oplog),
        }
    }

    /// The source to read from `start` on: that which has written it, if one is given and can be read, and else the chosen.
    async fn writer_or_chosen(&self, writer: Option<SourceKind>, start: Position) -> Result<SourceKind> {
        let chosen = self.kind();
        let has_made_way = self.0.has_changed() || self.0.fallback().choice.is_some();
        match writer.filter(|&writer| writer != chosen && !has_made_way) {
            None => return Ok(chosen),
            Some(SourceKind::ChangeStream) => {
                let connected = self.0.change_stream().await;
                return connected.map(|_| SourceKind::ChangeStream).map_err(|it| unfinished_time(it, start));
            }
            Some(SourceKind::Oplog) => {}
        }
        let (deadline, mut retries) = (Instant::now() + LONGEST_OUTAGE, Retries::default());
        let failure = loop {
            match self.0.oplog().await {
                Ok(_) => return Ok(SourceKind::Oplog),
                Err(outage) if outage.is_transient() && Instant::now() < deadline => {
                    retries.pause_after(&outage).await
                }
                Err(failure) => break failure,
            }
        };
        warn!(
            code = %Code::SourceChanged,
            "the stream starts at a position in the shards' oplogs, which cannot be read. If that lies within a cluster \
             time, or if the last run has crashed, some events come again, with new ids: {}",
            failure.cause
        );
        self.0.note_change();
        Ok(chosen)
    }

    async fn open_oplog(
        &self,
        checkpoint: &Checkpoint,
        options: SourceOptions,
    ) -> Result<OpenedSource<EitherSource>> {
        let oplog = self.0.oplog().await?;
        if !checkpoint.is_through_mongos() {
            return Ok(oplog
                .open(checkpoint, options)
                .await?
                .map(|source| EitherSource::Oplog(Box::new(source))));
        }
        let (reached, start) = (checkpoint.reached(), checkpoint.reached().next());
        let mut in_shards =
            checkpoint.at(&oplog.locate(Start::At(GlobalPosition::before(start))).await?.shards);
        in_shards.prepared_since = (checkpoint.prepared_since.filter(|&since| since < reached))
            .map(|since| Timestamp::new(since.seconds.saturating_sub(PREPARE_TO_COMMIT_SECONDS), 0));
        let mut opened = oplog.open(&in_shards, options).await?;
        if let Some(removal) = oplog.last_shard_removal(start).await? {
            let shard = ShardAddress { name: format!("removed at {removal}"), hosts: String::new() };
            opened.vanished.push(ShardPosition::in_new_shard(shard, Position::Time { ts: start }));
        }
        Ok(opened.map(|source| EitherSource::Oplog(Box::new(source))))
    }
}

impl Connector for LiveConnector {
    type Source = LiveSource;
    type Member = Server;

    fn deployment(&self) -> &Deployment<Self::Member> {
        &self.0.deployment
    }

    async fn locate(&self, start: Start) -> Result<Located> {
        let kind = match start {
            Start::At(start) => self.writer_or_chosen(Self::source_within(start), start.position).await?,
            _ => self.kind(),
        };
        let mut located = of_kind!(self.0, kind, it => it.locate(start))?;
        if let (Some(mongos), Start::At(_) | Start::Earliest) = (self.0.deployment.router(), start) {
            let added_by = mongos.last_shard_added_by().await?;
            located.shard_added_by = Some(added_by).filter(|&time| time > located.start.position.ts());
        }
        Ok(located)
    }

    async fn check_history(&self, start: GlobalPosition) -> Result<()> {
        let kind = self.writer_or_chosen(Self::source_within(start), start.position).await?;
        of_kind!(self.0, kind, it => it.check_history(start))
    }

    async fn last_shard_removal(&self, since: Timestamp) -> Result<Option<Timestamp>> {
        of_kind!(self.0, self.kind(), it => it.last_shard_removal(since))
    }

    async fn open(
        &self,
        checkpoint: &Checkpoint,
        options: SourceOptions,
    ) -> Result<OpenedSource<LiveSource>> {
        let may_repeat = !self.settings().is_exactly_once();
        let has_unfinished_time = may_repeat || checkpoint.touched() > checkpoint.reached();
        let writer = if has_unfinished_time { Self::writer_of(checkpoint) } else { None };
        let start =
            checkpoint.global_position().map_or(Position::Time { ts: Timestamp::ZERO }, |it| it.position);
        let kind = self.writer_or_chosen(writer, start).await?;
        let opened = match kind {
            SourceKind::Oplog => self.open_oplog(checkpoint, options).await,
            SourceKind::ChangeStream => {
                let opened = self.0.change_stream().await?.open(checkpoint, options).await;
                opened.map(|it| it.map(|source| EitherSource::ChangeStream(Box::new(source))))
            }
        };
        let opened = match opened {
            Err(failure) => return Err(self.0.change_source_after(kind, failure, start).await),
            Ok(opened) => opened,
        };
        let stay = self.0.fallback().stay();
        let handover = match stay {
            Some(stay) => Some(Handover::ending_fallback(checkpoint.touched().next(), Instant::now() + stay)),
            None if kind == self.kind() => None,
            None => {
                let (old, new) = (kind.name(), self.kind().name());
                info!(code = %Code::SourceChosen, "the source {old} first finishes what it has begun, and then {new} takes over");
                let published_by = if may_repeat { opened.collections.last_write() } else { Timestamp::ZERO };
                Some(Handover::after_restart(checkpoint.touched(), published_by))
            }
        };
        Ok(opened.map(|source| LiveSource::new(source, Arc::clone(&self.0), start, handover)))
    }

    async fn collections(&self) -> Result<Arc<dyn Collections>> {
        of_kind!(self.0, self.kind(), it => it.collections())
    }
}
