//! Reads that go side by side as of one time, and enter the stream there.

use std::pin::pin;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::timeout;
use tracing::warn;

use super::{Copier, events};
use crate::event::{Position, Timestamp};
use crate::failure::Result;
use crate::pipeline::outlet::Outlet;
use crate::snapshot::{CollectionCopy, Snapshots, Step};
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
        steps.truncate(allowance.min(self.stream.settings.snapshot.parallelism.into()) as usize);
        let share = allowance / steps.len().max(1) as u32;
        for (place, (copy, step, scanner)) in steps.into_iter().enumerate() {
            let (copy, limit) =
                (copy.clone(), share.min(self.efforts.entry(copy.number).or_default().limit()));
            reads.spawn(async move {
                let outcome = scanner.read(&copy.name, step, time, limit).await;
                (place, Answer::new(copy, &scanner, outcome))
            });
        }
        Round { time, reads }
    }

    pub async fn finish_round(&mut self, Round { time, reads }: Round, position: Position) -> Result<()> {
        if position.settled_time() != Some(time) {
            return Ok(());
        }
        let mut all = pin!(reads.join_all());
        let mut answers = loop {
            match timeout(SLOW_ROUND, &mut all).await {
                Ok(answers) => break answers,
                Err(_) => {
                    warn!("changes are held up by a slow read for the snapshot; check the load on the set")
                }
            }
        };
        answers.sort_by_key(|&(place, _)| place);
        for (_, answer) in answers {
            let number = answer.number;
            if let Some(chunk) = self.unless_missed(answer)? {
                self.pace.spend(chunk.count);
                self.efforts.entry(number).or_default().learn_from(&chunk);
                self.chunks.push((number, chunk));
            }
        }
        Ok(())
    }

    /// Each chunk is one batch, whose checkpoint goes exactly as far as its documents do.
    pub(super) async fn publish_chunks(&mut self, outlet: &mut Outlet<'_>, position: Position) -> Result<()> {
        for (number, chunk) in std::mem::take(&mut self.chunks) {
            let applies = outlet.snapshots.advance(number, &chunk.advance, chunk.count.into());
            let Some(copy) = outlet.snapshots.copy(number).filter(|_| applies).cloned() else { continue };
            let bytes_each = &mut self.efforts.entry(number).or_default().formatted_bytes_each;
            outlet.reserve(chunk.count as usize * *bytes_each * 9 / 8);
            events::publish_chunk(outlet, &copy, position.ts(), &chunk).await?;
            *bytes_each = outlet.unflushed_bytes().checked_div(chunk.count as usize).unwrap_or(*bytes_each);
            drop(chunk);
            outlet.flush(position).await;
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
                    Step::Natural(natural) => self.members.running(&natural.process).ok(),
                    Step::Range { .. } => self.members.best(),
                };
                possible.extend(scanner.map(|scanner| (rank, (copy, step, scanner))));
            }
        }
        possible.sort_by_key(|&(rank, _)| rank);
        possible.into_iter().map(|(_, step)| step).collect()
    }
}
