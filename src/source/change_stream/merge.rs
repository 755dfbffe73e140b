//! The change streams of several targets as one, in the order of their tokens.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::task::Poll;

use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::cursor::{Cursor, CursorBatch, RawEvent};
use super::noop::NoopTrigger;
use super::request::{Request, StreamError};
use super::slices::{SlicedCursor, Slicing};
use crate::event::Timestamp;
use crate::order::BatchBudget;

struct Input {
    batches: mpsc::Receiver<Result<CursorBatch, StreamError>>,
    events: VecDeque<RawEvent>,
    /// See [`CursorBatch::complete`].
    complete: Timestamp,
    is_backlog: bool,
}

enum Reader {
    Plain(Box<Cursor>),
    Sliced(Box<SlicedCursor>),
}

impl Input {
    /// It holds at most one batch that has not been taken, and ends when the `tasks` are dropped.
    fn spawn(mut reader: Reader, complete: Timestamp, tasks: &mut JoinSet<()>) -> Self {
        let (sender, batches) = mpsc::channel(1);
        tasks.spawn(async move {
            while let Ok(room) = sender.reserve().await {
                let batch = match &mut reader {
                    Reader::Plain(cursor) => cursor.next().await,
                    Reader::Sliced(cursor) => cursor.next().await,
                };
                let has_failed = batch.is_err();
                room.send(batch);
                if has_failed {
                    return;
                }
            }
        });
        Self { batches, events: VecDeque::new(), complete, is_backlog: false }
    }
}

pub struct MergedEvents {
    inputs: Vec<Input>,
    noop_trigger: Option<NoopTrigger>,
    _cursors: JoinSet<()>,
}

impl MergedEvents {
    /// Gives every event later than `after`. There must be at least one request.
    pub fn new(requests: Vec<Request>, after: Timestamp) -> Self {
        Self::with_budget(BatchBudget::among(requests.len()), requests, after)
    }

    /// For a caller that reads all there is. Several streams, like the shards behind a `mongos`, already work in parallel.
    pub fn in_slices(requests: Vec<Request>, after: Timestamp, slicing: Slicing) -> Self {
        match &requests[..] {
            [only] if only.server.is_router() => Self::new(requests, after),
            [_] if !slicing.has_several_cursors() => Self::with_budget(slicing.budget, requests, after),
            [_] => Self::of(requests, after, |request| {
                Reader::Sliced(Box::new(SlicedCursor::new(request, after, slicing)))
            }),
            _ => Self::new(requests, after),
        }
    }

    /// For a caller that needs only the first few events.
    pub fn with_small_batches(requests: Vec<Request>, after: Timestamp) -> Self {
        Self::with_budget(BatchBudget::among(usize::MAX), requests, after)
    }

    fn with_budget(budget: BatchBudget, requests: Vec<Request>, after: Timestamp) -> Self {
        Self::of(requests, after, |request| Reader::Plain(Box::new(Cursor::new(request, after, budget))))
    }

    fn of(requests: Vec<Request>, after: Timestamp, reader: impl Fn(Request) -> Reader) -> Self {
        let noop_trigger = requests.first().filter(|it| it.server.is_router()).cloned().map(NoopTrigger::new);
        let mut cursors = JoinSet::new();
        let input = |request| Input::spawn(reader(request), after, &mut cursors);
        Self { inputs: requests.into_iter().map(input).collect(), noop_trigger, _cursors: cursors }
    }

    /// Every event up to this time has been taken.
    pub fn complete(&self) -> Timestamp {
        let taken = |input: &Input| input.events.front().map_or(input.complete, |next| next.time.previous());
        self.inputs.iter().map(taken).min().unwrap_or_default()
    }

    /// Every stream has been read up to this time, though the rest of that time itself may still be on its way.
    pub fn reached(&self) -> Timestamp {
        let read =
            |input: &Input| input.events.back().map_or(input.complete, |last| last.time.max(input.complete));
        self.inputs.iter().map(read).min().unwrap_or_default()
    }

    pub fn is_backlog(&self) -> bool {
        self.inputs.iter().any(|input| input.is_backlog)
    }

    /// The next event if it is no later than `through`, and if no stream can still bring an earlier one.
    #[inline]
    pub fn pop(&mut self, through: Timestamp) -> Option<RawEvent> {
        if let [only] = &mut self.inputs[..] {
            return only.events.pop_front_if(|next| next.time <= through);
        }
        let heads =
            self.inputs.iter().enumerate().filter_map(|(place, it)| Some((place, it.events.front()?)));
        let (place, next) = heads.min_by(|(_, one), (_, other)| {
            (one.time, one.index).cmp(&(other.time, other.index)).then_with(|| text(one).cmp(text(other)))
        })?;
        let is_settled = |input: &Input| !input.events.is_empty() || input.complete >= next.time;
        if next.time > through || !self.inputs.iter().all(is_settled) {
            return None;
        }
        let next = self.inputs[place].events.pop_front()?;
        // The streams of both collections give a rename.
        for other in &mut self.inputs {
            other
                .events
                .pop_front_if(|it| (it.time, it.index) == (next.time, next.index) && text(it) == text(&next));
        }
        Some(next)
    }

    /// Takes one more batch, for a stream whose events have all been taken. The caller waits for the time `goal`. It is
    /// cancel safe.
    pub async fn fetch(&mut self, goal: Option<Timestamp>) -> Result<(), StreamError> {
        self.fetch_for(|input| input.events.is_empty(), goal).await
    }

    /// The events up to `through`, in order of time. They stay in memory until they are taken.
    pub async fn peek(&mut self, through: Timestamp) -> Result<Vec<&RawEvent>, StreamError> {
        while self.inputs.iter().any(|input| input.complete < through) {
            self.fetch_for(|input| input.complete < through, Some(through)).await?;
        }
        let mut events =
            Vec::from_iter(self.inputs.iter().flat_map(|it| &it.events).filter(|it| it.time <= through));
        events.sort_by_key(|event| event.time);
        Ok(events)
    }

    async fn fetch_for(
        &mut self,
        is_wanted: impl Fn(&Input) -> bool,
        goal: Option<Timestamp>,
    ) -> Result<(), StreamError> {
        let (input, batch) = poll_fn(|context| {
            let mut wanted =
                Vec::from_iter(self.inputs.iter_mut().enumerate().filter(|(_, it)| is_wanted(it)));
            wanted.sort_by_key(|(_, input)| input.complete);
            let mut polled = wanted
                .into_iter()
                .map(|(place, input)| input.batches.poll_recv(context).map(|it| (place, it)));
            polled.find(Poll::is_ready).unwrap_or(Poll::Pending)
        })
        .await;
        let CursorBatch { events, complete, is_backlog } =
            batch.expect("a cursor ends only after its failure")?;
        let input = &mut self.inputs[input];
        input.events.extend(events);
        (input.complete, input.is_backlog) = (complete, is_backlog);
        let goal = goal.filter(|&goal| goal > self.complete());
        self.noop_trigger.iter_mut().filter(|_| !is_backlog).for_each(|trigger| trigger.poll(goal));
        Ok(())
    }

    /// Waits for the next event. `None` once all up to `through` have been taken.
    pub async fn next(&mut self, through: Timestamp) -> Result<Option<RawEvent>, StreamError> {
        loop {
            match self.pop(through) {
                None if self.complete() < through => self.fetch(Some(through)).await?,
                next => return Ok(next),
            }
        }
    }
}

fn text(event: &RawEvent) -> &[u8] {
    event.token().map_or(&[], |token| token.text)
}
