//! Distinguishes a replica set that was restored from a backup from one that `--uri` names by mistake.
//!
//! MongoDB's restore procedure initiates the replica set again, which gives it a new `replicaSetId`. That id contains
//! its creation time. A replica set of the same name that was initiated after the stream's position counts as the
//! restored one. A replica set that already existed at that position is another deployment.

use bson::oid::ObjectId;

use crate::code::Code;
use crate::failure::Failure;
use crate::state::SetIdentity;

/// Whether `live` has the name of `former`, and was initiated no earlier than both `former` and the second `since`.
pub fn has_replaced(live: &SetIdentity, former: &SetIdentity, since: u32) -> bool {
    let initiated = |replica_set: &SetIdentity| {
        Some(ObjectId::parse_str(replica_set.id.as_ref()?).ok()?.timestamp().timestamp_millis() / 1000)
    };
    let is_later = |(live, former): (i64, i64)| live >= former.max(since.into());
    live.name == former.name
        && !live.is_same_as(former)
        && initiated(live).zip(initiated(former)).is_some_and(is_later)
}

/// This failure ends the session. The next session compares the checkpoint with the new replica set, as a restart
/// would.
pub fn reinitiated(live: &SetIdentity) -> Failure {
    Failure::transient(
        Code::ReplicaSetReinitiated,
        format!("the members have been initiated again, as {live}"),
        "stop any member of the former replica set",
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_replica_set_of_the_same_name_initiated_after_the_position_counts_as_restored() {
        let replica_set = |name: &str, second: u32| SetIdentity {
            name: name.to_owned(),
            id: Some(format!("{second:08x}{:016x}", 0)),
        };
        let live =
            [replica_set("rs0", 30), replica_set("rs0", 15), replica_set("rs1", 30), replica_set("rs0", 10)];
        assert_eq!(
            live.map(|live| has_replaced(&live, &replica_set("rs0", 10), 20)),
            [true, false, false, false]
        );
    }
}
