//! Reads that go side by side as of one time, and enter the stream there.

use std::collections::HashSet;
use std::pin::pin;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::timeout;
use tracing::warn;

use super::{Copier, events};
use crate::code::Code;
use crate::event::{Namespace, Timestamp, document_hash};
use crate::failure::Result;
use crate::pipeline::outlet::Outlet;
use crate::pipeline::read::Reader;
use crate::snapshot::{CollectionCopy, Piece, Snapshots, Step};
use crate::source::Feeds;
use crate::source::snapshot::{Chunk, Miss, Scanner};

const SLOW_ROUND: Duration = Duration::from_secs(5);

pub struct Round {
    time: Timestamp,
    /// Each with its place in the round.
    reads: JoinSet<(usize, Answer<Chunk>)>,
}

/// What a member said about a copy.
pub struct Answer<T> {
    pub number: u32,
    pub name: String,
    pub address: String,
    pub outcome: Result<T, Miss>,
}

impl<T> Answer<T> {
    pub fn new(copy: CollectionCopy, scanner: &Scanner, outcome: Result<T, Miss>) -> Self {
        Self { number: copy.number, name: copy.name, address: scanner.address().to_owned(), outcome }
    }
}

impl Copier {
    /// The stream must not pass `time` until the round is finished and published.
    pub fn start_round(&mut self, time: Timestamp, snapshots: &Snapshots) -> Round {
        let mut reads = JoinSet::new();
        if snapshots.copies().is_empty()
            || !self.agenda.allows_copies_at(time)
            || !self.is_near_the_head(time)
        {
            return Round { time, reads };
        }
        let mut ahead = snapshots.clone();
        for (number, chunk) in &self.chunks {
            ahead.advance(*number, &chunk.advance, chunk.count.into());
        }
        let allowance = self.pace.allowance();
        let mut steps = self.possible_steps(&ahead, time);
        // Every shard can be read at once, but then each for less.
        let parallelism = u32::from(self.stream.settings.snapshot.parallelism);
        steps.truncate(allowance.min(parallelism.max(self.topology.shards.len() as u32 - 1)) as usize);
        let count = steps.len() as u32;
        for (place, (copy, step, scanner)) in steps.into_iter().enumerate() {
            let limit =
                self.efforts.entry(copy.number).or_default().limit() * parallelism / count.max(parallelism);
            let (copy, limit) = (copy.clone(), limit.clamp(1, allowance / count));
            reads.spawn(async move {
                let outcome = scanner.read(&copy.name, step, time, limit).await;
                (place, Answer::new(copy, &scanner, outcome))
            });
        }
        Round { time, reads }
    }

    pub async fn finish_round(
        &mut self,
        Round { time, reads }: Round,
        reader: &mut Reader<'_>,
        feeds: &Feeds<'_>,
    ) -> Result<()> {
        if reads.is_empty() || reader.reached() != time {
            return Ok(());
        }
        let servers = if self.topology.is_cluster() {
            "mongos and the shards, and that they answer"
        } else {
            "the set"
        };
        let mut all = pin!(reads.join_all());
        let mut answers = loop {
            match timeout(SLOW_ROUND, &mut all).await {
                Ok(answers) => break answers,
                Err(_) => {
                    warn!(
                        code = %Code::SnapshotSlowsStream,
                        "changes are held up by a slow read for the snapshot; check the load on {servers}"
                    )
                }
            }
        };
        answers.sort_by_key(|&(place, _)| place);
        let unsettled = reader.unsettled_documents(&feeds.archive()).await?;
        for (_, answer) in answers {
            let (number, name) = (answer.number, answer.name.clone());
            let Some(chunk) = self.unless_missed(answer, &mut reader.outlet().snapshots)? else { continue };
            let effort = self.efforts.entry(number).or_default();
            if let Some(usable) = first_unsettled(&chunk, Namespace::parse(name.as_bytes()), &unsettled) {
                effort.stop_short(usable as u32, time);
                continue;
            }
            self.pace.spend(chunk.count);
            effort.learn_from(&chunk);
            effort.read_at = Some(time);
            self.chunks.push((number, chunk));
        }
        Ok(())
    }

    /// Each chunk is one batch, whose checkpoint goes exactly as far as its documents do.
    pub(super) async fn publish_chunks(&mut self, outlet: &mut Outlet<'_>, time: Timestamp) -> Result<()> {
        for (number, chunk) in std::mem::take(&mut self.chunks) {
            let applies = outlet.snapshots.advance(number, &chunk.advance, chunk.count.into());
            let Some(copy) = outlet.snapshots.copy(number).filter(|_| applies).cloned() else { continue };
            let bytes_each = &mut self.efforts.entry(number).or_default().formatted_bytes_each;
            events::publish_documents(outlet, &copy, time, chunk.documents()).await?;
            *bytes_each = outlet.unflushed_bytes().checked_div(chunk.count as usize).unwrap_or(*bytes_each);
            drop(chunk);
            outlet.flush().await;
        }
        Ok(())
    }

    /// Every copy's first step comes before any copy's second.
    fn possible_steps<'s>(
        &mut self,
        snapshots: &'s Snapshots,
        time: Timestamp,
    ) -> Vec<(&'s CollectionCopy, Step, Scanner)> {
        let mut possible = Vec::new();
        for copy in snapshots
            .copies()
            .iter()
            .filter(|copy| self.efforts.entry(copy.number).or_default().is_ready_at(time))
        {
            for (rank, step) in copy.scan.iter().flat_map(|scan| scan.steps()).enumerate() {
                let scanner = match &step {
                    Step::Natural(natural) | Step::Sharded(_, Piece::Direct { natural, .. }) => {
                        self.members.running(&natural.process).ok()
                    }
                    Step::Range { .. } | Step::Sharded(..) => self.members.best(),
                };
                possible.extend(scanner.map(|scanner| (rank, (copy, step, scanner))));
            }
        }
        possible.sort_by_key(|&(rank, _)| rank);
        possible.into_iter().map(|(_, step)| step).collect()
    }
}

/// A read already shows a cross-shard transaction whose commit entry is still to come, so it would not be exact there.
fn first_unsettled(chunk: &Chunk, namespace: Namespace<'_>, unsettled: &HashSet<u64>) -> Option<usize> {
    if unsettled.is_empty() {
        return None;
    }
    let mut ids = chunk.documents().map(|document| document.ok()?.at(b"_id"));
    ids.position(|id| id.is_some_and(|id| unsettled.contains(&document_hash(namespace, id))))
}
