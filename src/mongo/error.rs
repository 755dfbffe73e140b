//! Classifies MongoDB's errors, and says what the operator can do about each.
//!
//! An error is transient unless it is known to be fatal. Each release of MongoDB adds codes for overload and for
//! changes of state. A stream that retries loses nothing, while the position of a stream that has exited may expire
//! from the oplog.

use mongodb::error::{
    CommandError, Error, ErrorKind, RESUMABLE_CHANGE_STREAM_ERROR, RETRYABLE_ERROR, SYSTEM_OVERLOADED_ERROR,
    TRANSIENT_TRANSACTION_ERROR,
};

use super::sign_in::missing_credentials;
use crate::code::Code;
use crate::event::{Namespace, Timestamp};
use crate::failure::{Failure, Severity};
use crate::state::ShardAddress;

pub const UNAUTHORIZED: i32 = 13;
/// A member gives this code when asked to wait for a time later than its own cluster time.
pub const INVALID_OPTIONS: i32 = 72;
/// In every version, this text distinguishes that refusal from the others with the same code.
const TIME_NOT_YET_KNOWN: &str = "must not be greater than the current clusterTime";
/// A view gives this code for an option that only a collection accepts.
pub const INVALID_PIPELINE_OPERATOR: i32 = 168;
pub const SNAPSHOT_TOO_OLD: i32 = 239;
pub const SNAPSHOT_UNAVAILABLE: i32 = 246;

/// Labels by which the server, or the driver, says that another try may succeed.
const RETRYABLE_LABELS: [&str; 4] =
    [RETRYABLE_ERROR, SYSTEM_OVERLOADED_ERROR, RESUMABLE_CHANGE_STREAM_ERROR, TRANSIENT_TRANSACTION_ERROR];

/// With these codes the server rejects the request itself, so a retry would get the same answer.
const FATAL_CODES: [i32; 19] = [
    2,     // BadValue
    9,     // FailedToParse
    14,    // TypeMismatch
    59,    // CommandNotFound
    73,    // InvalidNamespace
    76,    // NoReplicationEnabled
    115,   // CommandNotSupported
    148,   // ReadConcernMajorityNotEnabled
    166,   // CommandNotSupportedOnView
    168,   // InvalidPipelineOperator
    238,   // NotImplemented
    303,   // DocumentDB's "Feature not supported"
    322,   // APIVersionError
    323,   // APIStrictError
    334,   // MechanismUnavailable
    8000,  // AtlasError
    10334, // BSONObjectTooLarge
    40414, // IDLFailedToParse
    40415, // IDLUnknownField
];

/// With these codes a server says that the account, its password or its mechanism is wrong.
const SIGN_IN_REFUSALS: [i32; 3] = [
    11, // UserNotFound
    UNAUTHORIZED,
    18, // AuthenticationFailed
];

pub const CHECK_ADDRESS: &str = "check the host and port in --uri, that mongod runs there, and that tls=true is set \
     exactly when the server wants TLS (with tlsCAFile=FILE for a private CA)";

pub const CHECK_ADVERTISED: &str = "the replica set advertises that member under this name, which may be known only \
    inside a container network. Start the member, or make the name resolve here; outside a sharded cluster you can \
    instead list in --uri an address of each member that works here";

/// Only `error.kind` is ever shown: the error itself prints the server's whole reply.
pub fn explain(address: &str, error: &Error, last_heartbeat: Option<String>) -> Failure {
    if let Some(failure) = missing_credentials(error) {
        return failure;
    }
    match &*error.kind {
        ErrorKind::ServerSelection { .. } => {
            let reason = last_heartbeat.unwrap_or_else(|| "it does not answer".to_owned());
            Failure::transient(
                Code::MongodbUnreachable,
                format!("cannot reach MongoDB at {address}: {reason}"),
                CHECK_ADDRESS,
            )
        }
        kind
        @ (ErrorKind::Io(_) | ErrorKind::ConnectionPoolCleared { .. } | ErrorKind::DnsResolve { .. }) => {
            Failure::transient(
                Code::MongodbUnreachable,
                format!("cannot reach MongoDB at {address}: {kind}"),
                CHECK_ADDRESS,
            )
        }
        ErrorKind::Authentication { message, .. } => match interruption_of_sign_in(error) {
            Some(interruption) => explain(address, interruption, last_heartbeat),
            None => Failure::denied(
                Code::MongodbAuthFailed,
                format!("MongoDB at {address} rejected the credentials: {message}"),
                fix_for_rejection(message),
            ),
        },
        ErrorKind::InvalidTlsConfig { message, .. } => Failure::usage(
            Code::MongodbTlsInvalid,
            format!("the TLS settings in --uri cannot be used: {message}"),
            "check that tlsCAFile and tlsCertificateKeyFile name readable PEM files, and the key's password",
        ),
        ErrorKind::Command(reply) if reply.code == UNAUTHORIZED => Failure::denied(
            Code::MongodbUnauthorized,
            format!("MongoDB at {address} does not let this account read local.oplog.rs"),
            "give the --username and password of a user who has `find` on local.oplog.rs, as the role `read` on \
             `local` does",
        ),
        ErrorKind::Command(reply) => Failure::new(
            Code::MongodbCommandFailed,
            if is_permanent(error) { Severity::Fatal } else { Severity::Transient },
            format!(
                "MongoDB at {address} answered {} ({}): {:?}",
                reply.code_name, reply.code, reply.message
            ),
            "look at that member's state and log",
        ),
        kind @ (ErrorKind::IncompatibleServer { .. } | ErrorKind::InvalidArgument { .. }) => Failure::fatal(
            Code::MongodbUnsupported,
            format!("MongoDB at {address}: {kind}"),
            "check that --uri leads to a replica set of MongoDB 5.0 or later",
        ),
        // The driver reports a connection that closes in the middle of a reply as malformed BSON.
        other => Failure::transient(
            Code::MongodbInterrupted,
            format!("MongoDB at {address} gave an incomplete reply: {other}"),
            "check the network to that member and any proxy on the way, and look in the member's log",
        ),
    }
}

/// The driver's message begins with the mechanism.
fn fix_for_rejection(message: &str) -> &'static str {
    if message.starts_with("MONGODB-AWS") {
        "check that the server offers MONGODB-AWS, and has a user in $external for the ARN of this IAM role or user \
         (`aws sts get-caller-identity` shows it)"
    } else if message.starts_with("MONGODB-OIDC") {
        "check that the server offers MONGODB-OIDC, trusts the token's issuer and audience, and has a user or a role \
         for its subject or groups"
    } else {
        "check the user name and password, and that authSource in --uri names the user's database"
    }
}

fn is_permanent(error: &Error) -> bool {
    matches!(&*error.kind, ErrorKind::Command(reply) if FATAL_CODES.contains(&reply.code))
        && !RETRYABLE_LABELS.iter().any(|label| error.contains_label(label))
}

/// The driver reports any error during a sign-in as a failure to authenticate, with the server's own as its source.
fn interruption_of_sign_in(error: &Error) -> Option<&Error> {
    let source: &Error = std::error::Error::source(error)?.downcast_ref::<Box<Error>>()?;
    let is_refusal = matches!(&*source.kind, ErrorKind::Command(it) if SIGN_IN_REFUSALS.contains(&it.code));
    (!is_refusal && !is_permanent(source)).then_some(source)
}

/// Also true if there was no token to sign in with, as the driver's client is then left in the same state.
pub fn is_refused_sign_in(error: &Error) -> bool {
    missing_credentials(error).is_some()
        || (matches!(*error.kind, ErrorKind::Authentication { .. })
            && interruption_of_sign_in(error).is_none())
}

/// Adds the shard's name to a failure. optail connects to a shard directly, so advice about `--uri` would mislead and
/// is replaced.
pub fn of_shard(shard: &ShardAddress, failure: Failure) -> Failure {
    let Failure { code, severity, cause, mut fix, .. } = failure;
    if code == Code::MongodbUnreachable {
        fix = format!(
            "optail reads each member itself, under the name that its replica set advertises, so one of {:?} must be \
             running and reachable from here",
            shard.hosts
        );
    } else if severity == Severity::Denied && !shard.is_config() {
        fix = "a shard knows only the users that were created on it, not those created through mongos. Create one on \
               each shard, and give it in --shard-username. It needs `find` on local.oplog.rs, and for pre-images on \
               config.system.preimages; for --snapshot-scan natural, `read` on the data and, from MongoDB 8.0, \
               `directShardOperations`"
            .to_owned();
    }
    Failure { cause: format!("{shard}: {cause}"), fix, ..failure }
}

/// Turns a server error with one of these `codes` into the inner error, for the caller to handle. Any other error stays
/// the outer one.
pub fn refused<T>(outcome: Result<T, Error>, codes: &[i32]) -> Result<Result<T, i32>, Error> {
    let is_expected = |reply: &CommandError| {
        codes.contains(&reply.code)
            && (reply.code != INVALID_OPTIONS || reply.message.contains(TIME_NOT_YET_KNOWN))
    };
    outcome.map(Ok).or_else(|error| match &*error.kind {
        ErrorKind::Command(reply) if is_expected(reply) => Ok(Err(reply.code)),
        _ => Err(error),
    })
}

pub fn may_not_read(address: &str, namespace: Namespace<'_>) -> Failure {
    Failure::denied(
        Code::MongodbUnauthorized,
        format!("MongoDB at {address} does not let this account read {namespace}"),
        "grant it `find` on that collection; nothing is lost",
    )
    .with_ns(namespace.full_name())
}

pub fn unexpected_reply(address: &str, problem: impl std::fmt::Display) -> Failure {
    Failure::fatal(
        Code::MongodbReplyInvalid,
        format!("MongoDB at {address} sent a reply that is not understood: {problem}"),
        "check that it is MongoDB itself, and a version that this optail supports",
    )
}

pub fn member_behind(address: &str, time: Timestamp) -> Failure {
    Failure::transient(Code::MemberBehind, format!("{address} has yet to reach {time}"), "try again")
}
