//! The MongoDB URI and credentials, read so that no mistake in it can put a password into a message.

mod mechanism;
mod options;
mod password_file;

use std::sync::Arc;

use mongodb::options::{ConnectionString, Credential, Tls, TlsOptions};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use tracing::warn;

use self::options::{Options, hides_an_essential_option};
use self::password_file::PasswordFile;
use super::{Flags, secret};
use crate::auth::WorkloadIdentity;
use crate::code::Code;
use crate::failure::{Failure, Result};

const FORM: &str =
    "write it as mongodb://[USER@]HOST[:PORT][,HOST...]/[?OPTIONS] or mongodb+srv://[USER@]NAME/";

#[derive(Clone)]
pub struct ConnectionSettings {
    pub uri: ConnectionString,
    /// A warning that names the options of `--uri` that were left out, if any were.
    pub ignored_options: Option<String>,
    password_file: Option<PasswordFile>,
    /// Where the token comes from, if the mechanism is MONGODB-OIDC.
    pub workload_identity: Option<Arc<WorkloadIdentity>>,
    /// The same settings with the shards' own account, if they have one.
    pub for_shards: Option<Box<ConnectionSettings>>,
}

impl ConnectionSettings {
    pub(super) fn new(flags: &Flags) -> Result<Self> {
        let password = secret::read("password", flags.password.as_deref(), flags.password_file.as_deref())?;
        let shard_password = secret::read(
            "shard-password",
            flags.shard_password.as_deref(),
            flags.shard_password_file.as_deref(),
        )?;
        let shard_password_file =
            PasswordFile::of("shard-password", flags.shard_password_file.as_ref(), shard_password.as_ref());
        let shard_credential = match (flags.shard_username.clone(), shard_password) {
            (Some(user), Some(password)) => {
                Some(Credential::builder().username(user).password(password).build())
            }
            (None, None) => None,
            _ => {
                return Err(Failure::usage(
                    Code::CredentialsIncomplete,
                    "the user for the shards has only one of a name and a password",
                    "give --shard-username, with --shard-password-file or OPTAIL_SHARD_PASSWORD",
                ));
            }
        };
        let (mut uri, ignored) = parse(&flags.uri, flags.username.as_deref(), password.as_deref())?;
        let workload_identity =
            mechanism::take_workload_identity(&mut uri.credential, flags.oidc_token_file.as_deref())?
                .map(Arc::new);
        uri.credential.iter_mut().for_each(mechanism::default_to_external_source);
        let ignored_options = (!ignored.is_empty()).then(|| {
            format!("ignoring options of --uri that mean nothing to optail: {}", ignored.join(", "))
        });
        ignored_options.iter().for_each(|warning| warn!(code = %Code::UriOptionIgnored, "{warning}"));
        let for_shards = shard_credential.map(|credential| {
            let mut uri = uri.clone();
            uri.credential = Some(credential);
            Box::new(Self {
                uri,
                ignored_options: None,
                password_file: shard_password_file,
                workload_identity: None,
                for_shards: None,
            })
        });
        let password_file = PasswordFile::of("password", flags.password_file.as_ref(), password.as_ref());
        Ok(Self { uri, ignored_options, password_file, workload_identity, for_shards })
    }

    /// The password as it was last read from its file. `uri` keeps the password that the process started with.
    pub fn password_in_file(&self) -> Option<String> {
        self.password_file.as_ref().map(PasswordFile::password)
    }

    pub fn reload_password(&self) {
        self.password_file.iter().for_each(PasswordFile::reload);
    }
}

/// Returns the connection string, and the names of the options that were left out of it.
fn parse(
    uri: &str,
    username: Option<&str>,
    password: Option<&str>,
) -> Result<(ConnectionString, Vec<String>)> {
    let Some((scheme @ ("mongodb" | "mongodb+srv"), rest)) = uri.trim().split_once("://") else {
        return Err(Failure::usage(
            Code::UriInvalid,
            "--uri does not start with mongodb:// or mongodb+srv://",
            FORM,
        ));
    };
    let hosts_end = rest.find(['/', '?']).unwrap_or(rest.len());
    let (user_info, location) = match rest[..hosts_end].rfind('@') {
        Some(at) => (Some(&rest[..at]), &rest[at + 1..]),
        None => (None, rest),
    };
    // A `/` or `?` in a password makes its first half look like a host, which later messages would name.
    let (before_options, query) = location.split_once('?').unwrap_or((location, ""));
    if before_options.contains('@') || Options::hold_credentials(query) {
        return Err(unescaped_credentials());
    }
    let user_info = credentials(user_info, username, password)?;
    if hides_an_essential_option(before_options) {
        return Err(Failure::usage(
            Code::UriInvalid,
            "--uri is not valid: it has an option before its ?",
            FORM,
        ));
    }
    let options = Options::sort(query)?;

    let with = |user_info: Option<&str>| {
        let user_info = user_info.map(|text| format!("{text}@")).unwrap_or_default();
        ConnectionString::parse(format!("{scheme}://{user_info}{before_options}?{}", options.query()))
    };
    let mut parsed = with(user_info.as_deref()).map_err(|_| {
        let harmless = user_info.map(|text| if text.contains(':') { "user:password" } else { "user" });
        match with(harmless) {
            Err(error) if !query.contains('@') => {
                Failure::usage(Code::UriInvalid, format!("--uri is not valid: {}", error.kind), FORM)
            }
            _ => unescaped_credentials(),
        }
    })?;
    // Like the driver's own TLS options, this one turns TLS on unless the URI turns it off.
    if options.allow_invalid_hostnames == Some(true) {
        parsed.tls.get_or_insert_with(|| Tls::Enabled(TlsOptions::default()));
    }
    if let (Some(allowed), Some(Tls::Enabled(tls))) = (options.allow_invalid_hostnames, &mut parsed.tls) {
        tls.allow_invalid_hostnames = Some(allowed);
    }
    Ok((parsed, options.ignored.iter().map(ToString::to_string).collect()))
}

/// Credentials that are given apart from the URI are put into it, so that the driver applies its usual defaults to
/// them.
fn credentials(
    in_uri: Option<&str>,
    username: Option<&str>,
    password: Option<&str>,
) -> Result<Option<String>> {
    let (uri_user, uri_password) = match in_uri.and_then(|text| text.split_once(':')) {
        Some((user, password)) => (Some(user), Some(password)),
        None => (in_uri, None),
    };
    let one_of = |what: &str, in_uri: Option<&str>, apart: Option<&str>| match (in_uri, apart) {
        (Some(_), Some(_)) => Err(Failure::usage(
            Code::SettingDuplicated,
            format!("the {what} is given both in --uri and apart"),
            "keep one",
        )),
        (_, Some(text)) => Ok(Some(utf8_percent_encode(text, NON_ALPHANUMERIC).to_string())),
        (text, None) => Ok(text.map(str::to_owned)),
    };
    match (one_of("user name", uri_user, username)?, one_of("password", uri_password, password)?) {
        (Some(user), Some(password)) => Ok(Some(format!("{user}:{password}"))),
        (None, Some(_)) => Err(Failure::usage(
            Code::CredentialsIncomplete,
            "there is a password but no user name",
            "add --username",
        )),
        (user, None) => Ok(user),
    }
}

fn unescaped_credentials() -> Failure {
    Failure::usage(
        Code::UriInvalid,
        "--uri is not valid; most likely its user name or password has one of : / ? # [ ] @ % unescaped",
        "percent-encode them, or take them out of the URI and use --username with --password-file or OPTAIL_PASSWORD",
    )
}

#[cfg(test)]
mod tests {
    use super::parse;

    #[test]
    fn a_password_given_apart_needs_no_escaping() {
        let (uri, _) = parse("mongodb://h/?authSource=app", Some("a@b"), Some("%+/?#@: é")).unwrap();
        let credential = uri.credential.unwrap();
        assert_eq!(credential.username.as_deref(), Some("a@b"));
        assert_eq!(credential.password.as_deref(), Some("%+/?#@: é"));
        assert_eq!(credential.source.as_deref(), Some("app"));
    }

    #[test]
    fn no_part_of_an_unescaped_password_is_repeated() {
        for special in ["/", "?", "@", ":", "%", "#", "/?", "?a=", "?a=b&c=", "@x/", "@x?"] {
            for password in [format!("hunter{special}sesame"), format!("4711{special}sesame")] {
                let Err(failure) = parse(&format!("mongodb://user:{password}@host/"), None, None) else {
                    panic!("{password} was accepted");
                };
                let message = failure.to_string();
                assert!(["hunter", "sesame", "4711"].iter().all(|part| !message.contains(part)), "{message}");
            }
        }
    }

    #[test]
    fn an_outside_identity_does_not_get_the_source_that_dns_names() {
        let (uri, _) = parse("mongodb+srv://a.b.invalid/?authMechanism=mongodb-aws", None, None).unwrap();
        let mut credential = uri.credential.unwrap();
        super::mechanism::default_to_external_source(&mut credential);
        assert_eq!(credential.source.as_deref(), Some("$external"));
    }

    #[test]
    fn other_mistakes_are_named() {
        let message = parse("mongodb://user:hunter@host/?replicaSett=a", None, None).unwrap_err().to_string();
        assert!(message.contains("write replicaSet") && !message.contains("hunter"), "{message}");
        assert!(
            parse("localhost:27017", None, None)
                .unwrap_err()
                .cause
                .contains("does not start with mongodb://")
        );
    }
}
