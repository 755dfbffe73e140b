//! The MongoDB URI and credentials, read so that no mistake in it can put a password into a message.

use mongodb::options::{ConnectionString, Credential};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::{Flags, secret};
use crate::failure::{Failure, Result};

const FORM: &str =
    "write it as mongodb://[USER@]HOST[:PORT][,HOST...]/[?OPTIONS] or mongodb+srv://[USER@]NAME/";

pub struct Login {
    pub uri: ConnectionString,
    /// For the shards, in place of the URI's.
    pub shard_credential: Option<Credential>,
}

impl Login {
    pub(super) fn new(flags: &Flags) -> Result<Self> {
        let password = secret::read("password", flags.password.as_deref(), flags.password_file.as_deref())?;
        let shard_password = secret::read(
            "shard-password",
            flags.shard_password.as_deref(),
            flags.shard_password_file.as_deref(),
        )?;
        let shard_credential = match (flags.shard_username.clone(), shard_password) {
            (Some(user), Some(password)) => {
                Some(Credential::builder().username(user).password(password).build())
            }
            (None, None) => None,
            _ => {
                return Err(Failure::usage(
                    "the user for the shards has only one of a name and a password",
                    "give --shard-username, with --shard-password-file or OPTAIL_SHARD_PASSWORD",
                ));
            }
        };
        Ok(Self { uri: parse(&flags.uri, flags.username.as_deref(), password.as_deref())?, shard_credential })
    }
}

fn parse(uri: &str, username: Option<&str>, password: Option<&str>) -> Result<ConnectionString> {
    let Some((scheme @ ("mongodb" | "mongodb+srv"), rest)) = uri.trim().split_once("://") else {
        return Err(Failure::usage("--uri does not start with mongodb:// or mongodb+srv://", FORM));
    };
    let hosts_end = rest.find(['/', '?']).unwrap_or(rest.len());
    let (user_info, location) = match rest[..hosts_end].rfind('@') {
        Some(at) => (Some(&rest[..at]), &rest[at + 1..]),
        None => (None, rest),
    };
    // A `/` or `?` in a password makes its first half look like a host, which later messages would name.
    let (before_options, options) = location.split_once('?').unwrap_or((location, ""));
    if before_options.contains('@') {
        return Err(unescaped_credentials());
    }
    let user_info = credentials(user_info, username, password)?;

    let with = |user_info: Option<&str>| {
        let user_info = user_info.map(|text| format!("{text}@")).unwrap_or_default();
        ConnectionString::parse(format!("{scheme}://{user_info}{location}"))
    };
    with(user_info.as_deref()).map_err(|_| {
        let harmless = user_info.map(|text| if text.contains(':') { "user:password" } else { "user" });
        match with(harmless) {
            Err(error) if !options.contains('@') => {
                Failure::usage(format!("--uri is not valid: {}", error.kind), FORM)
            }
            _ => unescaped_credentials(),
        }
    })
}

/// Those given apart from the URI are put into it, so that the driver applies its usual defaults to them.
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
        (Some(_), Some(_)) => {
            Err(Failure::usage(format!("the {what} is given both in --uri and apart"), "keep one"))
        }
        (_, Some(text)) => Ok(Some(utf8_percent_encode(text, NON_ALPHANUMERIC).to_string())),
        (text, None) => Ok(text.map(str::to_owned)),
    };
    match (one_of("user name", uri_user, username)?, one_of("password", uri_password, password)?) {
        (Some(user), Some(password)) => Ok(Some(format!("{user}:{password}"))),
        (None, Some(_)) => Err(Failure::usage("there is a password but no user name", "add --username")),
        (user, None) => Ok(user),
    }
}

fn unescaped_credentials() -> Failure {
    Failure::usage(
        "--uri is not valid; most likely its user name or password has one of : / ? # [ ] @ % unescaped",
        "percent-encode them, or take them out of the URI and use --username with --password-file or OPTAIL_PASSWORD",
    )
}

#[cfg(test)]
mod tests {
    use super::parse;

    #[test]
    fn a_password_given_apart_needs_no_escaping() {
        let uri = parse("mongodb://h/?authSource=app", Some("a@b"), Some("%+/?#@: é")).unwrap();
        let credential = uri.credential.unwrap();
        assert_eq!(credential.username.as_deref(), Some("a@b"));
        assert_eq!(credential.password.as_deref(), Some("%+/?#@: é"));
        assert_eq!(credential.source.as_deref(), Some("app"));
    }

    #[test]
    fn no_part_of_an_unescaped_password_is_repeated() {
        for special in ["/", "?", "@", ":", "%", "#", "/?", "?a=", "@x/", "@x?"] {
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
    fn other_mistakes_are_named() {
        let message = parse("mongodb://user:hunter@host/?replicaSett=a", None, None).unwrap_err().to_string();
        assert!(
            message.contains("similar name exists: replicaset") && !message.contains("hunter"),
            "{message}"
        );
        assert!(
            parse("localhost:27017", None, None)
                .unwrap_err()
                .cause
                .contains("does not start with mongodb://")
        );
    }
}
