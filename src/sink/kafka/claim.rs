//! Which of the daemons with one name is the newest. Each writes a claim to the checkpoint topic when it starts, once
//! and outside any transaction, and stops for good when it finds a later one.
//!
//! Kafka fences a transactional producer by who started one last, and a producer must start anew after an outage. A
//! daemon that woke from a long freeze would so fence its successor, if it did not look for a later claim first.
//! Kafka does not fence the producers of at-least-once delivery at all, so such a daemon keeps looking.

use std::time::{Duration, Instant};

use bson::oid::ObjectId;
use rdkafka::consumer::Consumer;
use rdkafka::{Message, Offset};
use tokio::runtime::Handle;
use tokio::sync::watch;
use tracing::debug;

use super::client::Clients;
use super::ledger::{Isolation, Ledger, Reader};
use super::sink::KafkaSink;
use crate::checkpoint::Checkpoint;
use crate::code::Code;
use crate::failure::{Failure, Result};
use crate::sink::{Records, Sink, Unsent};

const CLAIM_KEY: &str = "/claim";
const LOOK_INTERVAL: Duration = Duration::from_millis(500);

/// After a longer time without a look, as after a freeze, nothing is sent until the next has ended.
const MAX_TIME_UNSEEN: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Claim {
    token: String,
    /// No later claim lies before this offset.
    checked_to: i64,
}

impl Claim {
    pub fn write(ledger: &Ledger<'_>) -> Result<Self> {
        let token = ObjectId::new().to_hex();
        Ok(Self { checked_to: ledger.append(CLAIM_KEY, token.as_bytes())?, token })
    }

    pub fn check_still_held(&mut self, clients: &Clients) -> Result<()> {
        let ledger = Ledger::new(clients);
        match self.is_superseded(&ledger, &ledger.reader(Isolation::Uncommitted)?)? {
            true => Err(superseded(clients.settings.stream_name())),
            false => Ok(()),
        }
    }

    fn is_superseded(&mut self, ledger: &Ledger<'_>, reader: &Reader) -> Result<bool> {
        let (_, end) = ledger.watermarks(reader)?;
        if end == self.checked_to {
            return Ok(false);
        }
        // A topic that has become shorter was deleted and made again, so all claims in it are later than this one.
        let from = if end < self.checked_to { Offset::Beginning } else { Offset::Offset(self.checked_to) };
        let last = ledger.last_record(reader, CLAIM_KEY, from)?;
        if last.is_some_and(|last| last.payload().is_some_and(|token| token != self.token.as_bytes())) {
            return Ok(true);
        }
        self.checked_to = end;
        Ok(false)
    }
}

/// The sink of at-least-once delivery, which takes nothing more once a newer daemon has claimed the stream.
pub struct ClaimedSink {
    sink: KafkaSink,
    looks: watch::Receiver<Look>,
    runtime: Handle,
}

struct Look {
    began: Instant,
    /// Why this daemon must stop.
    verdict: Result<()>,
}

impl ClaimedSink {
    pub fn new(sink: KafkaSink, claim: Claim, clients: &Clients, runtime: Handle) -> Self {
        let (sender, looks) = watch::channel(Look { began: Instant::now(), verdict: Ok(()) });
        let clients = clients.clone();
        std::thread::spawn(move || keep_looking(claim, &clients, &sender));
        Self { sink, looks, runtime }
    }

    fn check_claim(&mut self) -> Result<()> {
        let now = Instant::now();
        let is_recent = |look: &Look| look.verdict.is_err() || look.began + MAX_TIME_UNSEEN >= now;
        let look = self.runtime.block_on(self.looks.wait_for(is_recent));
        look.expect("the thread that looks ends only after a verdict").verdict.clone()
    }
}

impl Sink for ClaimedSink {
    fn send(&mut self, records: &Records) -> Result<(), Unsent> {
        self.check_claim()?;
        self.sink.send(records)
    }

    fn commit(&mut self, checkpoints: &[Checkpoint]) -> Result<()> {
        self.check_claim()?;
        self.sink.commit(checkpoints)
    }
}

/// A look that fails in an outage gives no verdict. The checkpoint goes to the same partition, so the sink is then
/// held up too, and says why.
fn keep_looking(mut claim: Claim, clients: &Clients, looks: &watch::Sender<Look>) {
    let (ledger, mut reader) = (Ledger::new(clients), None);
    loop {
        std::thread::sleep(LOOK_INTERVAL);
        let began = Instant::now();
        let mut look = || -> Result<bool> {
            // One that has failed is not kept, as it may have a long queue of old errors.
            let current = reader.take().map_or_else(|| ledger.reader(Isolation::Uncommitted), Ok)?;
            let is_superseded = claim.is_superseded(&ledger, &current)?;
            // It would otherwise go on fetching a hundred times a second.
            reader = current.unassign().ok().map(|()| current);
            Ok(is_superseded)
        };
        let verdict = match look() {
            Ok(true) => Err(superseded(clients.settings.stream_name())),
            Ok(false) => Ok(()),
            Err(failure) if failure.is_transient() => {
                debug!("cannot look for the claim of a newer daemon: {}", failure.cause);
                Ok(())
            }
            Err(failure) => Err(failure),
        };
        let is_final = verdict.is_err();
        if looks.send(Look { began, verdict }).is_err() || is_final {
            return;
        }
    }
}

fn superseded(stream_name: &str) -> Failure {
    Failure::fatal(
        Code::StreamTakenOver,
        format!("fenced: a newer optail has taken over the stream {stream_name:?}"),
        "leave this one stopped; run only one daemon for each --name",
    )
}
