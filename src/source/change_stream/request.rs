//! The `aggregate` that opens a change stream, and what the server's refusals of it mean.

use std::time::Duration;

use bson::{Document, doc};
use mongodb::Client;
use mongodb::action::Action;
use mongodb::error::{CommandError, Error, ErrorKind};
use mongodb::options::SelectionCriteria;
use mongodb::raw_batch_cursor::RawBatchCursor;

use super::target::Target;
use crate::code::Code;
use crate::event::Timestamp;
use crate::failure::Failure;
use crate::mongo::{Server, UNAUTHORIZED, is_of_other_service, max_time_ms, other_service};

const EXPANDED_EVENTS: &str = "showExpandedEvents";
const RAW_UPDATES: &str = "showRawUpdateDescription";
const SPLIT_STAGE: &str = "$changeStreamSplitLargeEvent";

const INVALID_NAMESPACE: i32 = 73;
const HISTORY_LOST: i32 = 286;
const OBJECT_TOO_LARGE: i32 = 10334;
/// Each fragment has the token, which holds the document's key in hex.
const FRAGMENT_TOO_LARGE: i32 = 7_182_500;

/// What a change stream offers beyond that of MongoDB 5.0. A managed service may refuse any of it, whatever its version.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Features {
    /// Events for more commands, the collections' UUIDs, and images.
    pub expanded_events: bool,
    /// An update as the oplog has it, where no two paths read alike.
    pub raw_updates: bool,
    /// An event of more than 16 MB in fragments.
    pub split_stage: bool,
}

impl Features {
    pub const ALL: Self = Self { expanded_events: true, raw_updates: true, split_stage: true };

    /// These features less the one that the server's message names, if it names one.
    fn less(self, message: &str) -> Option<Self> {
        let less = Self {
            expanded_events: self.expanded_events && !message.contains(EXPANDED_EVENTS),
            raw_updates: self.raw_updates && !message.contains(RAW_UPDATES),
            split_stage: self.split_stage && !message.contains(SPLIT_STAGE),
        };
        (less != self).then_some(less)
    }
}

/// All that a change stream is opened with, besides its start.
#[derive(Clone)]
pub struct Request {
    pub server: Server,
    /// For the shards behind a `mongos`.
    pub read_preference: Option<SelectionCriteria>,
    pub target: Target,
    pub features: Features,
    pub pre_images: bool,
    pub post_images: bool,
    /// Also the writes that the server marks `fromMigrate`, which then look like any other.
    pub migration_events: bool,
    /// Each becomes a `$match`.
    pub conditions: Vec<Document>,
    /// How long the server holds an idle `getMore`, and so how often it says how far it has read.
    pub idle_wait: Duration,
}

/// Why a change stream gives no more events.
#[derive(Debug)]
pub enum StreamError {
    /// The oplog no longer reaches back to where it stands.
    HistoryLost,
    /// The server offers only these features.
    Lacks(Features),
    /// No database can have the target's name.
    InvalidName,
    Failed(Failure),
}

impl From<Failure> for StreamError {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

/// For a caller that has no way to go on. A new session asks the server again what it offers and what history it has.
impl From<StreamError> for Failure {
    fn from(error: StreamError) -> Self {
        let cause = match error {
            StreamError::Failed(failure) => return failure,
            StreamError::HistoryLost => "the oplog has rolled over under it",
            StreamError::Lacks(_) | StreamError::InvalidName => {
                "the server refuses what it has accepted before"
            }
        };
        Self::transient(
            Code::OplogCursorLost,
            format!("a change stream has to be opened again: {cause}"),
            "try again",
        )
    }
}

impl Request {
    /// The first reply has no event, so it comes at once. Without `from`, the stream starts now.
    pub async fn open(
        &self,
        from: Option<Timestamp>,
        batch_size: u32,
    ) -> Result<RawBatchCursor, StreamError> {
        self.run(self.command(from), batch_size).await
    }

    pub fn command(&self, from: Option<Timestamp>) -> Document {
        let Features { expanded_events, raw_updates, split_stage } = self.features;
        let mut options = Document::new();
        options.extend(from.map(|from| ("startAtOperationTime".to_owned(), from.into())));
        let is_for_all = self.target == Target::Deployment;
        for (name, is_on) in [
            ("allChangesForCluster", is_for_all),
            (EXPANDED_EVENTS, expanded_events),
            (RAW_UPDATES, raw_updates),
            ("showMigrationEvents", self.migration_events),
        ] {
            options.extend(is_on.then(|| (name.to_owned(), true.into())));
        }
        for (name, is_on) in
            [("fullDocumentBeforeChange", self.pre_images), ("fullDocument", self.post_images)]
        {
            options.extend((is_on && expanded_events).then(|| (name.to_owned(), "whenAvailable".into())));
        }
        let mut pipeline = vec![doc! { "$changeStream": options }];
        pipeline.extend(self.conditions.iter().map(|condition| doc! { "$match": condition }));
        pipeline.extend(split_stage.then(|| doc! { SPLIT_STAGE: {} }));
        doc! {
            "aggregate": self.target.aggregated(),
            "pipeline": pipeline,
            "cursor": { "batchSize": 0 },
            "maxTimeMS": max_time_ms(self.open_limit()),
        }
    }

    pub async fn run(&self, command: Document, batch_size: u32) -> Result<RawBatchCursor, StreamError> {
        let (database, preference) = (self.target.database().to_owned(), self.read_preference.clone());
        let idle_wait = self.idle_wait;
        self.call(self.open_limit(), async move |client: Client| {
            let database = client.database(&database);
            let aggregate = database.run_cursor_command(command).batch_size(batch_size).max_time(idle_wait);
            aggregate.optional(preference, |it, among| it.selection_criteria(among)).batch().await
        })
        .await
    }

    /// [`Server::call`], with the errors that are particular to a change stream.
    pub async fn call<T, F>(&self, limit: Duration, call: impl FnOnce(Client) -> F) -> Result<T, StreamError>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, Error>> + Send + 'static,
    {
        let features = self.features;
        let is_particular = move |reply: &CommandError| {
            [UNAUTHORIZED, INVALID_NAMESPACE, HISTORY_LOST, OBJECT_TOO_LARGE, FRAGMENT_TOO_LARGE]
                .contains(&reply.code)
                || is_of_other_service(reply)
                || features.less(&reply.message).is_some()
        };
        let sorted = |client| {
            let called = call(client);
            async move {
                called.await.map(Ok).or_else(|error| match &*error.kind {
                    ErrorKind::Command(reply) if is_particular(reply) => Ok(Err(reply.clone())),
                    _ => Err(error),
                })
            }
        };
        self.server.call(limit, sorted).await?.map_err(|reply| match reply.code {
            // These two repeat the whole command in their message.
            UNAUTHORIZED => self.denial().into(),
            INVALID_NAMESPACE => StreamError::InvalidName,
            OBJECT_TOO_LARGE | FRAGMENT_TOO_LARGE => self.too_large().into(),
            HISTORY_LOST => StreamError::HistoryLost,
            code => features.less(&reply.message).map(StreamError::Lacks).unwrap_or_else(|| {
                let problem =
                    format!("offers no change stream of MongoDB: it answers {:?} ({code})", reply.message);
                other_service(self.server.address(), &problem).into()
            }),
        })
    }

    /// A `mongos` has to reach every shard.
    fn open_limit(&self) -> Duration {
        2 * self.server.timeout()
    }

    fn denial(&self) -> Failure {
        let fix = match self.target {
            Target::Deployment => {
                "name each database in --include, with no * in its name, and grant the role `read` there; or grant \
                 `readAnyDatabase`"
            }
            _ => "grant it the role `read` there",
        };
        let (address, target) = (self.server.address(), &self.target);
        let cause =
            format!("MongoDB at {address} does not let this account open a change stream on {target}");
        Failure::denied(Code::MongodbUnauthorized, cause, fix)
    }

    fn too_large(&self) -> Failure {
        let upgrade = match self.features.split_stage {
            true => "",
            false => "; or upgrade to MongoDB 6.0.9 or later, which sends most such events in parts",
        };
        Failure::fatal(
            Code::ChangeEventTooLarge,
            format!(
                "MongoDB at {} cannot send the next change event of {}, as it is over 16 MB",
                self.server.address(),
                self.target
            ),
            format!("read past it with --source oplog{upgrade}. Nothing is lost"),
        )
    }
}
