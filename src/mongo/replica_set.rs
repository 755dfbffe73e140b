//! The members of a replica set and their states, as its monitor last reported them.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::Notify;
use tokio::sync::futures::OwnedNotified;
use tokio::time::{Instant, timeout, timeout_at};

use super::error::CHECK_ADDRESS;
use super::heartbeat::Heartbeat;
use super::server::Server;
use crate::code::Code;
use crate::event::Timestamp;
use crate::failure::{Failure, Result, Severity};
use crate::order::Role;
use crate::state::SetIdentity;

/// How long the members that answer wait for those that may be frozen.
const SLOW_MEMBER_WAIT: Duration = Duration::from_secs(2);

/// A member that holds data.
#[derive(Clone)]
pub struct ServerDescription<M = Server> {
    pub member: M,
    /// `None` until it has first answered, or failed to.
    pub role: Option<Role>,
    /// `None` while it does not answer.
    pub heartbeat: Option<Heartbeat>,
    /// Why it does not answer.
    pub failure: Option<Arc<Failure>>,
}

impl<M> ServerDescription<M> {
    pub fn is_readable(&self) -> bool {
        self.role.is_some_and(|role| role != Role::Unavailable)
    }

    pub fn last_write(&self) -> Timestamp {
        self.heartbeat.map_or(Timestamp::ZERO, |heartbeat| heartbeat.last_write)
    }
}

#[derive(Clone)]
pub struct ReplicaSet<M = Server> {
    /// The replica set that the holder is reading. See [`latest_identity`](Self::latest_identity).
    pub identity: SetIdentity,
    shared: Arc<Shared<M>>,
}

/// The monitor's end. It does not keep the replica set alive.
pub struct ReplicaSetUpdater<M = Server>(Weak<Shared<M>>);

/// A `watch` channel would do, but it wakes its receivers in a random order, which a simulation could not repeat.
struct Shared<M> {
    latest: Mutex<Latest<M>>,
    changed: Arc<Notify>,
}

struct Latest<M> {
    identity: SetIdentity,
    members: Arc<[ServerDescription<M>]>,
}

impl<M: Clone> ReplicaSet<M> {
    pub fn new(identity: SetIdentity, members: Arc<[ServerDescription<M>]>) -> (Self, ReplicaSetUpdater<M>) {
        let latest = Mutex::new(Latest { identity: identity.clone(), members });
        let shared = Arc::new(Shared { latest, changed: Arc::default() });
        let updater = ReplicaSetUpdater(Arc::downgrade(&shared));
        (Self { identity, shared }, updater)
    }

    /// It differs from `identity` once the members have been initiated as a new replica set.
    pub fn latest_identity(&self) -> SetIdentity {
        self.shared.latest().identity.clone()
    }

    pub fn is_replaced(&self) -> bool {
        self.shared.latest().identity != self.identity
    }

    pub fn members(&self) -> Arc<[ServerDescription<M>]> {
        Arc::clone(&self.shared.latest().members)
    }

    /// The latest that any member has reported, which may be a second or so old.
    pub fn last_write(&self) -> Timestamp {
        self.members().iter().map(ServerDescription::last_write).max().unwrap_or_default()
    }

    /// A refusal of the credentials, if most members give one and none can be read. Those that refuse cannot say
    /// which is the primary, and a few may only be syncing the users.
    pub fn denial(&self) -> Option<Failure> {
        let members = self.members();
        let failures = members.iter().filter_map(|member| member.failure.as_deref());
        let mut denials = failures.filter(|failure| failure.severity == Severity::Denied);
        let is_final = 2 * denials.clone().count() > members.len()
            && !members.iter().any(ServerDescription::is_readable);
        denials.next().filter(|_| is_final).cloned()
    }

    /// The members, once each has answered or failed to.
    pub async fn discovered_members(&self) -> Arc<[ServerDescription<M>]> {
        self.wait_for(|members| members.iter().all(|member| member.role.is_some())).await
    }

    /// The primary, or failing that the member that has come furthest.
    pub async fn primary_preferred(&self) -> Result<M> {
        let is_primary = |member: &ServerDescription<M>| member.role == Some(Role::Primary);
        let is_settled = |members: &[ServerDescription<M>]| {
            members.iter().any(is_primary) || members.iter().all(|member| member.role.is_some())
        };
        let members =
            timeout(SLOW_MEMBER_WAIT, self.wait_for(is_settled)).await.unwrap_or_else(|_| self.members());
        let best =
            members.iter().filter(|it| it.is_readable()).max_by_key(|it| (is_primary(it), it.last_write()));
        best.map(|best| best.member.clone()).ok_or_else(no_readable_member)
    }

    /// Asks every member. Returns the least answer of those that give one, and whether all did.
    pub async fn least_answer<T: Ord>(&self, question: impl AsyncFn(&M) -> Result<T>) -> Result<(T, bool)> {
        let members = self.members();
        let mut asked: FuturesUnordered<_> = members.iter().map(|it| question(&it.member)).collect();
        let (mut answers, mut failures, mut deadline) = (Vec::new(), Vec::new(), None);
        loop {
            let next = match deadline {
                Some(deadline) => timeout_at(deadline, asked.next()).await.ok().flatten(),
                None => asked.next().await,
            };
            match next {
                Some(Ok(answer)) => {
                    answers.push(answer);
                    deadline.get_or_insert_with(|| Instant::now() + SLOW_MEMBER_WAIT);
                }
                Some(Err(failure)) => failures.push(failure),
                None => break,
            }
        }
        let have_all_answered = answers.len() == members.len();
        let gravest =
            || failures.into_iter().min_by_key(Failure::is_transient).unwrap_or_else(no_readable_member);
        Ok((answers.into_iter().min().ok_or_else(gravest)?, have_all_answered))
    }

    /// Ends at the first report that comes after this call, even if that is before the first poll.
    pub fn changed(&self) -> OwnedNotified {
        Arc::clone(&self.shared.changed).notified_owned()
    }

    async fn wait_for(&self, holds: impl Fn(&[ServerDescription<M>]) -> bool) -> Arc<[ServerDescription<M>]> {
        loop {
            let (changed, members) = (self.changed(), self.members());
            if holds(&members) {
                return members;
            }
            changed.await;
        }
    }
}

impl<M> ReplicaSetUpdater<M> {
    /// `identity` is given only if the members have been initiated as a new replica set. Returns false once every
    /// [`ReplicaSet`] has been dropped.
    pub fn report(&self, identity: Option<SetIdentity>, members: Arc<[ServerDescription<M>]>) -> bool {
        let Some(shared) = self.0.upgrade() else { return false };
        {
            let mut latest = shared.latest();
            latest.members = members;
            identity.into_iter().for_each(|identity| latest.identity = identity);
        }
        shared.changed.notify_waiters();
        true
    }
}

impl<M> Shared<M> {
    fn latest(&self) -> MutexGuard<'_, Latest<M>> {
        self.latest.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub fn no_readable_member() -> Failure {
    Failure::transient(
        Code::MongodbUnreachable,
        "no member of the replica set can be read yet",
        CHECK_ADDRESS,
    )
}
