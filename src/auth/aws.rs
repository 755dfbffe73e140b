//! This process's AWS credentials, from the SDK's default chain: variables, the profile, a web identity, the container's
//! endpoint, and the instance's role.
//!
//! The chain keeps nothing, and MongoDB's driver would run it for every connection. A process has one AWS identity, so
//! one cache serves all clients of MongoDB and Kafka.

use std::error::Error;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use aws_config::environment::EnvironmentVariableRegionProvider;
use aws_config::meta::region::RegionProviderChain;
use aws_config::profile::ProfileFileRegionProvider;
use aws_config::{BehaviorVersion, Region};
use aws_credential_types::Credentials;
use aws_credential_types::provider::ProvideCredentials;

use crate::code::Code;
use crate::failure::{Failure, Result};

const TIMEOUT: Duration = Duration::from_secs(10);

/// Keys in a file have no expiry and yet may be replaced, so nothing is kept for long.
const LONGEST_REUSE: Duration = Duration::from_secs(60);

/// Where a role is assumed if no region is set. It is the region of STS's global endpoint.
const DEFAULT_STS_REGION: &str = "us-east-1";

struct Cache {
    /// With the time until which they are reused.
    credentials: Option<(Credentials, SystemTime)>,
    last_failure: Option<Failure>,
}

static CACHE: Mutex<Cache> = Mutex::new(Cache { credentials: None, last_failure: None });

/// Clients that connect at the same time wait for one run of the chain.
static LOADING: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

/// Every failure is transient, because the chain cannot tell a missing role from an endpoint that is down.
pub async fn credentials() -> Result<Credentials> {
    let loaded = tokio::time::timeout(TIMEOUT, async {
        let _alone = LOADING.lock().await;
        let reusable = cache().credentials.clone().filter(|(_, until)| SystemTime::now() < *until);
        match reusable {
            Some((credentials, _)) => Ok(credentials),
            None => load().await,
        }
    });
    let timed_out = |_| Err(unavailable(&format!("no answer came within {} s", TIMEOUT.as_secs())));
    loaded.await.unwrap_or_else(timed_out).inspect_err(|failure| cache().last_failure = Some(failure.clone()))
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
    let variables = RegionProviderChain::first_try(EnvironmentVariableRegionProvider::new());
    variables.or_else(ProfileFileRegionProvider::new()).region().await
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
        unavailable(&if reason.is_empty() { error.to_string() } else { reason })
    })?;
    let now = SystemTime::now();
    let lifetime = credentials.expiry().map(|expiry| expiry.duration_since(now).unwrap_or_default());
    // A quarter of the lifetime ends well before a token that is signed with them is renewed, at half.
    let reuse = lifetime.map_or(LONGEST_REUSE, |lifetime| LONGEST_REUSE.min(lifetime / 4));
    cache().credentials = Some((credentials.clone(), now + reuse));
    Ok(credentials)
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
