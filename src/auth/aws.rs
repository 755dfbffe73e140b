//! This process's AWS credentials, from the SDK's default chain: variables, the profile, a web identity, the container's
//! endpoint, and the instance's role.
//!
//! The chain keeps nothing, and MongoDB's driver would run it for every connection. A process has one AWS identity, so
//! one cache serves all clients of MongoDB and Kafka.

use std::error::Error;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use aws_config::environment::EnvironmentVariableRegionProvider;
use aws_config::meta::region::ProvideRegion;
use aws_config::profile::ProfileFileRegionProvider;
use aws_config::{BehaviorVersion, Region};
use aws_credential_types::Credentials;
use aws_credential_types::provider::ProvideCredentials;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::code::Code;
use crate::failure::{Failure, Result};

pub const LONG_WAIT: Duration = Duration::from_secs(10);

/// The SDK does not end a `credential_process` that is given up, so a new run of the chain must be rare.
const LONGEST_LOAD: Duration = Duration::from_secs(120);

/// Keys in a file have no expiry and yet may be replaced, so nothing is kept for long.
const LONGEST_REUSE: Duration = Duration::from_secs(60);

/// Where a role is assumed if no region is set. It is the region of STS's global endpoint.
const DEFAULT_STS_REGION: &str = "us-east-1";

struct Cache {
    /// With the time until which they are reused.
    credentials: Option<(Credentials, SystemTime)>,
    /// The run of the chain that is under way. It outlasts the callers that stop waiting for it.
    loading: Option<watch::Receiver<Option<Result<Credentials>>>>,
    has_loaded: bool,
    last_failure: Option<Failure>,
}

static CACHE: Mutex<Cache> =
    Mutex::new(Cache { credentials: None, loading: None, has_loaded: false, last_failure: None });

/// Every failure is transient, because the chain cannot tell a missing role from an endpoint that is down.
pub async fn credentials(longest_wait: Duration) -> Result<Credentials> {
    let mut loading = {
        let mut cache = cache();
        if let Some((credentials, _)) =
            cache.credentials.as_ref().filter(|(_, until)| SystemTime::now() < *until)
        {
            return Ok(credentials.clone());
        }
        cache.loading.get_or_insert_with(start_loading).clone()
    };
    let loaded = timeout(longest_wait, loading.wait_for(Option::is_some)).await;
    let loaded = loaded.ok().and_then(|loaded| loaded.ok()?.clone());
    loaded
        .unwrap_or_else(|| Err(silent(longest_wait)))
        .inspect_err(|it| cache().last_failure = Some(it.clone()))
}

/// Whether the chain has ever given credentials.
pub fn has_loaded() -> bool {
    cache().has_loaded
}

/// Why [`credentials`] last failed. MongoDB's driver does not pass the reason on.
pub fn last_failure() -> Option<Failure> {
    cache().last_failure.clone()
}

/// Has the next call of [`credentials`] run the chain again.
pub fn forget_credentials() {
    cache().credentials = None;
}

/// The region in the variables or the profile. The instance is not asked, as outside EC2 that takes a second to fail.
pub async fn configured_region() -> Option<Region> {
    let is_set = |region: &Region| !region.as_ref().is_empty();
    match EnvironmentVariableRegionProvider::new().region().await.filter(is_set) {
        None => ProfileFileRegionProvider::new().region().await.filter(is_set),
        region => region,
    }
}

/// On a thread of its own, as the caller's runtime may end first.
fn start_loading() -> watch::Receiver<Option<Result<Credentials>>> {
    let (sender, receiver) = watch::channel(None);
    std::thread::spawn(move || {
        let loaded =
            block_on(async { timeout(LONGEST_LOAD, load()).await.map_err(|_| silent(LONGEST_LOAD))? });
        cache().loading = None;
        sender.send_replace(Some(loaded));
    });
    receiver
}

/// For a thread that has no runtime, which the SDK needs.
pub fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(|error| {
        let cause = format!("cannot ask for AWS credentials: {error}");
        Failure::transient(Code::AwsCredentialsUnavailable, cause, "check the limit on open files")
    })?;
    runtime.block_on(work)
}

/// The chain is built each time, because it reads the profile only once.
async fn load() -> Result<Credentials> {
    let region = configured_region().await.unwrap_or(Region::from_static(DEFAULT_STS_REGION));
    let config = aws_config::defaults(BehaviorVersion::latest()).region(region).load().await;
    let chain = config.credentials_provider().ok_or_else(|| unavailable("the SDK has no provider"))?;
    let credentials = chain.provide_credentials().await.map_err(|error| {
        // The errors' `Debug` would show the endpoint's whole response.
        let causes = std::iter::successors(error.source(), |&cause| cause.source());
        let reason = Vec::from_iter(causes.map(ToString::to_string)).join(": ");
        match reason.as_str() {
            "" => unavailable(&error.to_string()),
            _ if reason.contains("cargo feature") => {
                unavailable("the profile uses SSO, which is not built into optail")
            }
            _ => unavailable(&reason),
        }
    })?;
    let now = SystemTime::now();
    let lifetime = credentials.expiry().map(|expiry| expiry.duration_since(now).unwrap_or_default());
    // A quarter of the lifetime ends well before a token that is signed with them is renewed, at half.
    let reuse = lifetime.map_or(LONGEST_REUSE, |lifetime| LONGEST_REUSE.min(lifetime / 4));
    let mut cache = cache();
    cache.credentials = Some((credentials.clone(), now + reuse));
    cache.has_loaded = true;
    Ok(credentials)
}

fn silent(waited: Duration) -> Failure {
    unavailable(&format!("no answer came within {} s", waited.as_secs()))
}

fn unavailable(reason: &str) -> Failure {
    Failure::transient(
        Code::AwsCredentialsUnavailable,
        format!("cannot get AWS credentials: {}", Vec::from_iter(reason.split_whitespace()).join(" ")),
        "give the instance, task or pod an IAM role, or set AWS_PROFILE, or AWS_ACCESS_KEY_ID and \
         AWS_SECRET_ACCESS_KEY. For an SSO profile, use `aws configure export-credentials`",
    )
}

fn cache() -> MutexGuard<'static, Cache> {
    CACHE.lock().unwrap_or_else(PoisonError::into_inner)
}
