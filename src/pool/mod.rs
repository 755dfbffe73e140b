//! Several daemons that share one stream. This one runs the units of whichever slots Kafka's group gives it.
//!
//! Slot 0 has the root: the whole stream or, once `--pool shards` has divided that, the config server. Each shard is
//! then a unit of its own, in the slot that its checkpoint names.

mod crew;
mod requests;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc::UnboundedReceiver;
use tracing::info;

use self::crew::Crew;
use crate::checkpoint::{Checkpoint, Register};
use crate::code::Code;
use crate::config::{PoolMode, Terms};
use crate::failure::{Failure, Result};
use crate::pipeline::{Shutdown, Stream, blocking};
use crate::retry::retrying;
use crate::sink::{Board, GroupEvent, KafkaOutput};

/// How soon a new shard's unit starts, and a retired one's is dropped.
const ROSTER_INTERVAL: Duration = Duration::from_millis(100);
const COPY_INTERVAL: Duration = Duration::from_secs(1);

/// `daemon` is the stream as one daemon alone would run it.
pub async fn serve(
    daemon: Arc<Stream>,
    kafka: Arc<KafkaOutput>,
    weight: u8,
    shutdown: &Shutdown,
) -> Result<()> {
    let entering = retrying(true, || enter(&daemon, &kafka));
    let Some(board) = shutdown.unless_requested(entering).await.transpose()? else { return Ok(()) };
    daemon.overview.board.get_or_init(|| board.clone());
    let name = daemon_name();
    let (group, mut events) = kafka.join_group(&name, weight)?;
    info!(code = %Code::PoolJoined, "joined the pool as {name:?}, and waiting for work");

    let mut crew = Crew::new(Arc::clone(&daemon), board.clone());
    let worked = shutdown.unless_requested(work(&daemon, &kafka, &board, &mut crew, &mut events)).await;
    // Its units are committed before the others hear that it has left, so their new owners repeat no work.
    let dismissed = crew.dismiss_all(shutdown).await;
    drop(events);
    tokio::select! {
        () = blocking(move || group.leave()) => info!(code = %Code::PoolLeft, "left the pool"),
        () = shutdown.out_of_patience() => {}
    }
    worked.unwrap_or(Ok(())).and(dismissed).and_then(|()| keep_copy(&daemon, &board))
}

async fn enter(daemon: &Stream, kafka: &Arc<KafkaOutput>) -> Result<Board> {
    let shards = if daemon.settings.pool_mode() == PoolMode::Shards {
        daemon.deployment.listed_shards().await?.len()
    } else {
        0
    };
    let (kafka, terms) = (Arc::clone(kafka), Terms::of(&daemon.settings));
    // A daemon of another deployment must not get as far as setting the terms.
    let reader = Arc::clone(&kafka);
    let copy = blocking(move || reader.read_copy()).await?;
    let chosen = Checkpoint::choose(daemon.progress.checkpoint(), copy.clone());
    daemon.deployment.vet_for_run(&chosen.clone().unwrap_or_default(), daemon.settings.on_history_lost)?;
    let moved_here = chosen.filter(|chosen| copy.is_some_and(|copy| copy != *chosen));
    blocking(move || {
        moved_here.iter().try_for_each(|moved| kafka.write_copy(moved).map_err(too_late_to_move))?;
        kafka.enter_pool(terms, shards.max(1) as i32)
    })
    .await
}

fn too_late_to_move(failure: Failure) -> Failure {
    if failure.is_transient() {
        return failure;
    }
    Failure::fatal(
        Code::CheckpointMoveConflict,
        format!(
            "the checkpoint was moved by hand in this state folder alone, and cannot be passed on: {}",
            failure.cause
        ),
        "to keep the move, drain the pool and start this daemon first; to give it up, delete this state folder",
    )
}

/// Returns only with a failure.
async fn work(
    daemon: &Arc<Stream>,
    kafka: &Arc<KafkaOutput>,
    board: &Board,
    crew: &mut Crew,
    events: &mut UnboundedReceiver<GroupEvent>,
) -> Result<()> {
    let (mut roster, mut copies) =
        (tokio::time::interval(ROSTER_INTERVAL), tokio::time::interval(COPY_INTERVAL));
    let mut requests = daemon.requests.lock().await;
    let mut removing = pin!(requests::keep_removing_served(kafka, board));
    loop {
        tokio::select! {
            Some(event) = events.recv() => match event {
                GroupEvent::Granted(tenure) => crew.grant(tenure),
                GroupEvent::Revoked { slots, are_lost, released } => {
                    crew.revoke(&slots, are_lost).await?;
                    drop(released);
                }
                GroupEvent::TopicMissing => {
                    let slots = board.look(Register::slots)?;
                    let create = || {
                        let kafka = Arc::clone(kafka);
                        blocking(move || kafka.ensure_slots(slots))
                    };
                    retrying(true, create).await?;
                }
                GroupEvent::Failed(failure) => return Err(failure),
            },
            Some(request) = requests.recv() => {
                tokio::spawn(requests::answer(request, Arc::clone(daemon), Arc::clone(kafka), board.clone(), crew.root()));
            }
            _ = copies.tick() => keep_copy(daemon, board)?,
            _ = roster.tick() => {}
            never = &mut removing => match never {},
        }
        crew.muster().await?;
    }
}

/// The pool does not need it. It serves `checkpoint show`, and limits the damage if the checkpoint topic is deleted.
fn keep_copy(daemon: &Stream, board: &Board) -> Result<()> {
    match board.look(Register::whole)? {
        Some(whole) if daemon.progress.checkpoint().as_ref() != Some(&whole) => daemon.save(whole),
        _ => Ok(()),
    }
}

pub fn daemon_name() -> String {
    let host = nix::unistd::gethostname().unwrap_or_default();
    format!("{}:{}", host.display(), std::process::id())
}
