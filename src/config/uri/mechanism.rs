//! The mechanisms with which MongoDB takes an identity from outside: MONGODB-AWS and MONGODB-OIDC.

use std::path::{Path, PathBuf};

use mongodb::options::{AuthMechanism, Credential};

use crate::auth::WorkloadIdentity;
use crate::code::Code;
use crate::config::secret;
use crate::failure::{Failure, Result};

const BUILT_IN: [&str; 6] =
    ["SCRAM-SHA-256", "SCRAM-SHA-1", "PLAIN", "MONGODB-X509", "MONGODB-AWS", "MONGODB-OIDC"];

/// With `ENVIRONMENT:k8s`, MongoDB's drivers read the file in the first of these that is set, or else the pod's token.
const KUBERNETES_VARIABLES: [&str; 2] = ["AZURE_FEDERATED_TOKEN_FILE", "AWS_WEB_IDENTITY_TOKEN_FILE"];
const KUBERNETES_TOKEN: &str = "/var/run/secrets/kubernetes.io/serviceaccount/token";

/// The value of `authMechanism` as the driver spells it. The driver's own error would speak of its Cargo features.
pub fn built_in(name: &str) -> Result<String> {
    let cause = match name.to_ascii_uppercase() {
        name if BUILT_IN.contains(&name.as_str()) => return Ok(name),
        name if name == "GSSAPI" => "Kerberos (authMechanism=GSSAPI in --uri) is not built into optail",
        _ => "the authMechanism in --uri is misspelt, or is not built into optail",
    };
    let fix = format!("use an account that signs in with one of {}", BUILT_IN.join(", "));
    Err(Failure::usage(Code::AuthMechanismUnsupported, cause, fix))
}

/// The driver would ignore the one mistake, and take the other for the server's refusal.
pub fn check(mechanism: Option<&str>, source: Option<&str>, properties: Option<&str>) -> Result<()> {
    let is_external = source.is_none_or(|source| ["$external", "%24external"].contains(&source));
    let (cause, fix) = match mechanism {
        None if properties.is_some_and(|it| it.to_uppercase().contains("ENVIRONMENT")) => {
            ("--uri has an ENVIRONMENT and no authMechanism", "add authMechanism=MONGODB-OIDC")
        }
        Some("MONGODB-AWS" | "MONGODB-OIDC") if !is_external => (
            "--uri has an authSource, but its authMechanism takes accounts only from $external",
            "remove authSource",
        ),
        _ => return Ok(()),
    };
    Err(Failure::usage(Code::UriInvalid, cause, fix))
}

/// The DNS record of an Atlas cluster names `admin` as the source, unless the credential already has one.
pub fn default_to_external_source(credential: &mut Credential) {
    if matches!(credential.mechanism, Some(AuthMechanism::MongoDbAws | AuthMechanism::MongoDbOidc)) {
        credential.source.get_or_insert_with(|| "$external".to_owned());
    }
}

/// Where the token comes from, if the mechanism is MONGODB-OIDC. A token file alone is enough to choose that mechanism.
///
/// The properties are taken out of the credential, because the driver refuses them beside a callback.
pub fn take_workload_identity(
    credential: &mut Option<Credential>,
    token_file: Option<&Path>,
) -> Result<Option<WorkloadIdentity>> {
    if token_file.is_some() {
        credential.get_or_insert_with(|| Credential::builder().mechanism(AuthMechanism::MongoDbOidc).build());
    }
    let conflict = || {
        Failure::usage(
            Code::SettingsConflict,
            "--oidc-token-file is given together with another way to sign in to MongoDB",
            "remove it, or else the user name, the password, and any other authMechanism or ENVIRONMENT in --uri",
        )
    };
    let Some(credential) = credential.as_mut().filter(|it| it.mechanism == Some(AuthMechanism::MongoDbOidc))
    else {
        return token_file.map_or(Ok(None), |_| Err(conflict()));
    };
    let properties = credential.mechanism_properties.take().unwrap_or_default();
    // The driver has checked the environment's name, and that the clouds have their resource.
    let resource = properties.get_str("TOKEN_RESOURCE").unwrap_or_default();
    let (origin, path) = match (properties.get_str("ENVIRONMENT").ok(), token_file) {
        (Some(_), Some(_)) => return Err(conflict()),
        (Some("azure"), None) => {
            return Ok(Some(WorkloadIdentity::azure(resource, credential.username.as_deref())));
        }
        (Some("gcp"), None) => return Ok(Some(WorkloadIdentity::gcp(resource))),
        (Some(_kubernetes), None) => {
            let path =
                KUBERNETES_VARIABLES.into_iter().filter_map(std::env::var_os).find(|path| !path.is_empty());
            ("the pod's token file", path.map_or(KUBERNETES_TOKEN.into(), PathBuf::from))
        }
        (None, Some(path)) => ("--oidc-token-file", path.to_owned()),
        (None, None) => {
            return Err(Failure::usage(
                Code::CredentialsIncomplete,
                "--uri has authMechanism=MONGODB-OIDC, but no setting says where the token comes from",
                "give --oidc-token-file, or add authMechanismProperties=ENVIRONMENT:k8s to --uri, or ENVIRONMENT:azure \
                 or ENVIRONMENT:gcp with ,TOKEN_RESOURCE:AUDIENCE. optail cannot sign in through a browser",
            ));
        }
    };
    let read = secret::rotating_file(origin, &path)?;
    Ok(Some(WorkloadIdentity::File { origin: format!("{origin} {}", path.display()), read }))
}
