//! Gives the driver its AWS credentials and OIDC tokens, and finds the reason in its error when there were none.

use std::sync::Arc;
use std::time::Duration;

use aws_credential_types::provider::error::CredentialsError;
use aws_credential_types::provider::{ProvideCredentials, SharedCredentialsProvider, future};
use futures_util::FutureExt;
use mongodb::error::{Error, ErrorKind};
use mongodb::options::oidc::{Callback, IdpServerResponse};
use mongodb::options::{AuthMechanism, Credential};

use crate::auth::{WorkloadIdentity, aws};
use crate::config::ConnectionSettings;
use crate::failure::Failure;
use crate::runtime::blocking;

/// Shorter than the deadline of a call to MongoDB, so that the failure names AWS.
const AWS_WAIT: Duration = Duration::from_secs(4);

/// Completes the credential of a client that is about to be built.
pub fn complete(credential: &mut Credential, connection: &ConnectionSettings) {
    if let Some(password) = connection.password_in_file() {
        credential.password = Some(password);
    }
    // The driver locks a callback for the whole of a sign-in. If clients shared one, a frozen member would keep optail
    // from signing in to the others.
    if let Some(identity) = &connection.workload_identity {
        credential.oidc_callback = oidc_callback(Arc::clone(identity));
    }
    if uses_aws_chain(credential) {
        credential.aws_credential_provider = Some(SharedCredentialsProvider::new(CachedAwsCredentials));
    }
}

/// The first AWS credentials may take longer than a call to MongoDB is given, so they are fetched before it.
pub async fn prepare(credential: Option<&Credential>) -> Result<(), Failure> {
    if credential.is_some_and(uses_aws_chain) && !aws::has_loaded() {
        aws::credentials(aws::LONG_WAIT).await?;
    }
    Ok(())
}

/// With a user name and a password, the driver takes those for the keys.
fn uses_aws_chain(credential: &Credential) -> bool {
    credential.mechanism == Some(AuthMechanism::MongoDbAws) && credential.username.is_none()
}

/// After a refusal, the next sign-in must not reuse what was cached.
pub fn forget_credentials(connection: &ConnectionSettings) {
    aws::forget_credentials();
    connection.workload_identity.iter().for_each(|identity| identity.forget());
}

/// The failure to get a token or AWS credentials, if that is what the error is. MongoDB has then judged nothing.
pub fn missing_credentials(error: &Error) -> Option<Failure> {
    match &*error.kind {
        // Of a provider's error, the driver keeps only this general text. optail has no other provider, so the text
        // shows that the last call for AWS credentials has failed.
        ErrorKind::Authentication { message, .. } if message.ends_with(&aws_error().to_string()) => {
            aws::last_failure()
        }
        _ => error.get_custom::<Failure>().cloned(),
    }
}

/// The driver calls it for its first connection, and again whenever a server rejects the token or asks for a new one.
fn oidc_callback(identity: Arc<WorkloadIdentity>) -> Callback {
    Callback::machine(move |_| {
        let identity = Arc::clone(&identity);
        let response = |token| IdpServerResponse::builder().access_token(token).build();
        blocking(move || identity.token().map(response).map_err(Error::custom)).boxed()
    })
}

#[derive(Debug)]
struct CachedAwsCredentials;

impl ProvideCredentials for CachedAwsCredentials {
    fn provide_credentials<'a>(&'a self) -> future::ProvideCredentials<'a>
    where
        Self: 'a,
    {
        future::ProvideCredentials::new(async { aws::credentials(AWS_WAIT).await.map_err(|_| aws_error()) })
    }
}

fn aws_error() -> CredentialsError {
    CredentialsError::provider_error("there are no AWS credentials")
}
