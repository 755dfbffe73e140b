//! What a MongoDB error means for the stream, and what to tell the operator.

use mongodb::error::{Error, ErrorKind};

use crate::checkpoint::ShardAddress;
use crate::event::{Namespace, Timestamp};
use crate::failure::{Failure, Severity};

pub const UNAUTHORIZED: i32 = 13;
/// How a member that has not heard of a time yet refuses to wait for it.
pub const INVALID_OPTIONS: i32 = 72;
/// How a view refuses an option that only a collection takes.
pub const INVALID_PIPELINE_OPERATOR: i32 = 168;
pub const SNAPSHOT_TOO_OLD: i32 = 239;
pub const SNAPSHOT_UNAVAILABLE: i32 = 246;

/// Server errors that elections, restarts, rollbacks, resyncs, moving chunks and overload cause.
const PASSING_CODES: &[i32] = &[
    6,     // HostUnreachable
    7,     // HostNotFound
    24,    // LockTimeout
    26,    // NamespaceNotFound
    43,    // CursorNotFound
    46,    // LockBusy
    50,    // MaxTimeMSExpired
    63,    // StaleShardVersion
    70,    // ShardNotFound
    89,    // NetworkTimeout
    91,    // ShutdownInProgress
    93,    // InvalidReplicaSetConfig
    94,    // NotYetInitialized
    112,   // WriteConflict
    117,   // ConflictingOperationInProgress
    133,   // FailedToSatisfyReadPreference
    134,   // ReadConcernMajorityNotAvailableYet
    136,   // CappedPositionLost
    150,   // StaleEpoch
    175,   // QueryPlanKilled
    189,   // PrimarySteppedDown
    202,   // NetworkInterfaceExceededTimeLimit
    211,   // KeyNotFound
    237,   // CursorKilled
    239,   // SnapshotTooOld
    246,   // SnapshotUnavailable
    249,   // StaleDbVersion
    262,   // ExceededTimeLimit
    279,   // ClientDisconnect
    365,   // TemporarilyUnavailable
    462,   // IngressRequestRateLimitExceeded
    9001,  // SocketException
    10107, // NotWritablePrimary
    11600, // InterruptedAtShutdown
    11601, // Interrupted
    11602, // InterruptedDueToReplStateChange
    13388, // StaleConfig
    13435, // NotPrimaryNoSecondaryOk
    13436, // NotPrimaryOrSecondary
];

pub const CHECK_ADDRESS: &str = "check the host and port in --uri, that mongod runs there, and that tls=true is set \
     exactly when the server wants TLS (with tlsCAFile=FILE for a private CA)";

pub const CHECK_ADVERTISED: &str = "the set advertises that member under this name, which may be known only inside a \
     container network. Start the member, or make the name resolve here; for a replica set you can instead list in \
     --uri an address of each member that works here";

/// Only `error.kind` is ever shown: the error itself prints the server's whole reply.
pub fn explain(address: &str, error: &Error, last_heartbeat: Option<String>) -> Failure {
    match &*error.kind {
        ErrorKind::ServerSelection { .. } => {
            let reason = last_heartbeat.unwrap_or_else(|| "it does not answer".to_owned());
            Failure::passing(format!("cannot reach MongoDB at {address}: {reason}"), CHECK_ADDRESS)
        }
        kind
        @ (ErrorKind::Io(_) | ErrorKind::ConnectionPoolCleared { .. } | ErrorKind::DnsResolve { .. }) => {
            Failure::passing(format!("cannot reach MongoDB at {address}: {kind}"), CHECK_ADDRESS)
        }
        ErrorKind::Authentication { message, .. } => Failure::denied(
            format!("MongoDB at {address} refused the credentials: {message}"),
            "check the user name and password, and that authSource in --uri names the user's database",
        ),
        ErrorKind::InvalidTlsConfig { message, .. } => Failure::usage(
            format!("the TLS settings in --uri cannot be used: {message}"),
            "check that tlsCAFile and tlsCertificateKeyFile name readable PEM files, and the key's password",
        ),
        ErrorKind::Command(reply) if reply.code == UNAUTHORIZED => Failure::denied(
            format!("MongoDB at {address} does not let this account read local.oplog.rs"),
            "give the --username and password of a user who has `find` on local.oplog.rs, as the role `read` on \
             `local` does",
        ),
        ErrorKind::Command(reply) => {
            let cause = format!(
                "MongoDB at {address} answered {} ({}): {:?}",
                reply.code_name, reply.code, reply.message
            );
            let severity =
                if PASSING_CODES.contains(&reply.code) { Severity::Passing } else { Severity::Lasting };
            Failure::new(
                severity,
                cause,
                "look at that member's state and log; optail needs to read its oplog",
            )
        }
        other => Failure::lasting(
            format!("MongoDB at {address}: {other}"),
            "check that --uri leads to a replica set of MongoDB 5.0 or later",
        ),
    }
}

/// Names the shard. optail connects to it directly, so advice on `--uri` would mislead.
pub fn of_shard(shard: &ShardAddress, Failure { severity, cause, mut fix }: Failure) -> Failure {
    if fix == CHECK_ADDRESS {
        fix = format!(
            "optail reads each member itself, so one of {:?} must be reachable from here",
            shard.hosts
        );
    } else if severity == Severity::Denied && !shard.is_config() {
        fix = "a shard knows only the users that were created on it, not those created through mongos. Create one on \
               each shard, and give it in --shard-username. It needs `find` on local.oplog.rs, and for pre-images on \
               config.system.preimages; for --snapshot-scan natural, `read` on the data and, from MongoDB 8.0, \
               `directShardOperations`"
            .to_owned();
    }
    Failure { severity, cause: format!("{shard}: {cause}"), fix }
}

/// Sets the server's refusals with these codes apart from its failures.
pub fn refused<T>(outcome: Result<T, Error>, codes: &[i32]) -> Result<Result<T, i32>, Error> {
    outcome.map(Ok).or_else(|error| match &*error.kind {
        ErrorKind::Command(reply) if codes.contains(&reply.code) => Ok(Err(reply.code)),
        _ => Err(error),
    })
}

pub fn may_not_read(address: &str, namespace: Namespace<'_>) -> Failure {
    Failure::denied(
        format!("MongoDB at {address} does not let this account read {namespace}"),
        "grant it `find` on that collection; nothing is lost",
    )
}

/// No member has the entries from `needed` on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LostHistory {
    pub needed: Timestamp,
    /// The oldest entry that any member has.
    pub oldest: Timestamp,
}

impl From<LostHistory> for Failure {
    fn from(LostHistory { needed, oldest }: LostHistory) -> Self {
        Self::new(
            Severity::Gap,
            format!(
                "history is lost: the stream needs the oplog from {needed}, but its oldest entry is {oldest}"
            ),
            "the changes in between are gone. To copy the collections again, run with --on-history-lost snapshot. To \
             go on without them, run with --on-history-lost skip, or move with `optail checkpoint set earliest` (or \
             `now`, or a later --from). A larger oplog (replSetResizeOplog) prevents this",
        )
    }
}

/// Lost history stands apart because a policy may let the stream go on.
#[derive(Debug)]
pub enum TailError {
    Lost(LostHistory),
    Failed(Failure),
}

impl From<Failure> for TailError {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}
