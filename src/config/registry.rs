use std::path::Path;

use tracing::warn;
use ureq::http::Uri;
use ureq::tls::RootCerts;

use super::flags::RegistryFlags;
use super::{file, secret};
use crate::auth::{ReadSecret, http};
use crate::code::Code;
use crate::failure::{Failure, Result};

/// These settings hold a secret, so they have no `Debug`.
#[derive(Clone)]
pub struct RegistrySettings {
    /// Servers of one registry. There is at least one.
    pub urls: Vec<Uri>,
    /// The user name and the password.
    pub account: Option<(String, ReadSecret)>,
    pub authorities: RootCerts,
}

impl RegistrySettings {
    pub fn new(flags: RegistryFlags) -> Result<Option<Self>> {
        let urls = match &flags.schema_registry {
            Some(urls) => {
                urls.trim().trim_end_matches(',').split(',').map(url).collect::<Result<Vec<_>>>()?
            }
            None if flags == RegistryFlags::default() => return Ok(None),
            None => {
                let cause = "a setting of the schema registry is given without --schema-registry";
                return Err(Failure::usage(
                    Code::SettingsConflict,
                    cause,
                    "add its URL, or remove those settings",
                ));
            }
        };
        let (given, file) =
            (flags.schema_registry_password.as_deref(), flags.schema_registry_password_file.as_deref());
        let account = match (
            flags.schema_registry_username,
            secret::rotating("schema-registry-password", given, file)?,
        ) {
            (None, None) => None,
            (Some(user), Some(password)) => Some((user, password)),
            _ => {
                return Err(Failure::usage(
                    Code::CredentialsIncomplete,
                    "the schema registry has a user name or a password, but not both",
                    "give --schema-registry-username, and --schema-registry-password-file or \
                     OPTAIL_SCHEMA_REGISTRY_PASSWORD",
                ));
            }
        };
        if account.is_some() && urls.iter().any(http::is_unencrypted) {
            warn!(code = %Code::SecretUnencrypted, "the password is sent unencrypted; give --schema-registry as https://");
        }
        let authorities =
            flags.schema_registry_ca_file.as_deref().map_or(Ok(RootCerts::PlatformVerifier), authorities)?;
        Ok(Some(Self { urls, account, authorities }))
    }
}

/// The text is not repeated, as it may hold a password.
fn url(text: &str) -> Result<Uri> {
    http::parse_url(text).filter(|url| url.query().is_none()).ok_or_else(|| {
        Failure::usage(
            Code::SettingInvalid,
            "--schema-registry is not an HTTP address, or has a user name, a password or a query in it",
            "write it as https://HOST:PORT, and give an account in --schema-registry-username and \
             --schema-registry-password-file",
        )
    })
}

fn authorities(path: &Path) -> Result<RootCerts> {
    let read = file::read_small(path).map_err(|error| error.to_string());
    read.and_then(|pem| http::authorities_in(&pem).ok_or("it holds no certificate".to_owned())).map_err(
        |problem| {
            Failure::usage(
                Code::SettingInvalid,
                format!("--schema-registry-ca-file {}: {problem}", path.display()),
                "give the CA's certificates in PEM, or remove it to trust the system's authorities",
            )
        },
    )
}
