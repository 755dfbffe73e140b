//! The options of a connection string, as applications in any language write them.
//!
//! The connection string specification has a driver ignore an option that it does not know, but the Rust driver
//! refuses it. So the options are sorted here first. One that may have been meant to secure the connection or to
//! choose the server is never ignored, since optail would then connect in a way that the user did not intend.

use std::time::Duration;

use mongodb::options::ConnectionString;

use super::mechanism;
use crate::code::Code;
use crate::failure::{Failure, Result};

/// These secure the connection or choose the server. A bad value is refused, and so is a similar name.
const ESSENTIAL: [&str; 18] = [
    "authMechanism",
    "authMechanismProperties",
    "authSource",
    "directConnection",
    "loadBalanced",
    "maxStalenessSeconds",
    "readPreference",
    "readPreferenceTags",
    "replicaSet",
    "srvMaxHosts",
    "srvServiceName",
    "tls",
    "ssl",
    "tlsAllowInvalidCertificates",
    "tlsCAFile",
    "tlsCertificateKeyFile",
    "tlsCertificateKeyFilePassword",
    "tlsInsecure",
];

/// The driver takes these too. One with a value that it does not understand is ignored.
const TUNING: [&str; 21] = [
    "appName",
    "compressors",
    "connectTimeoutMS",
    "enableOverloadRetargeting",
    "heartbeatFrequencyMS",
    "journal",
    "localThresholdMS",
    "maxAdaptiveRetries",
    "maxConnecting",
    "maxIdleTimeMS",
    "maxPoolSize",
    "minPoolSize",
    "readConcernLevel",
    "retryReads",
    "retryWrites",
    "serverMonitoringMode",
    "serverSelectionTimeoutMS",
    "w",
    "waitQueueTimeoutMS",
    "wTimeoutMS",
    "zlibCompressionLevel",
];

const BOOLEANS: [&str; 6] =
    ["directConnection", "loadBalanced", "ssl", "tls", "tlsAllowInvalidCertificates", "tlsInsecure"];

/// The driver has this setting, but does not read it from a URI. The second name is the Java driver's.
const ALLOW_INVALID_HOSTNAMES: [&str; 2] = ["tlsAllowInvalidHostnames", "sslInvalidHostNameAllowed"];

/// They turn off checks that the driver does not make.
const REVOCATION_CHECKS: [&str; 2] = ["tlsDisableCertificateRevocationCheck", "tlsDisableOCSPEndpointCheck"];

/// An unknown name that starts like this is about TLS, authentication, or the way to the server.
const SECURITY_PREFIXES: [&str; 6] = ["tsl", "auth", "cert", "user", "pass", "proxy"];

/// So is one that has any of these in it, such as `useSSL`.
const ENCRYPTION_WORDS: [&str; 4] = ["tls", "ssl", "encrypt", "secur"];

/// Studio 3T keeps notes of its own in a URI, beside the real options.
const STUDIO_3T_PREFIX: &str = "3t.";

/// They loosen the checks of TLS, and so mean nothing without it.
const RELAXATIONS: [&str; 2] = ["tlsAllowInvalidCertificates", "tlsInsecure"];

/// The driver refuses to send heartbeats more often.
const SHORTEST_HEARTBEAT: Duration = Duration::from_millis(500);

#[derive(Debug, Default)]
pub struct Options<'a> {
    /// Names and values for the driver.
    kept: Vec<(&'a str, String)>,
    pub ignored: Vec<&'a str>,
    pub allow_invalid_hostnames: Option<bool>,
}

impl<'a> Options<'a> {
    /// Whether an `@` stands where it can only be the end of a password, which a `?` has cut in two.
    pub fn hold_credentials(query: &str) -> bool {
        let is_known = |pair: &str| {
            pair.split_once('=').is_some_and(|(name, _)| is_in(&ESSENTIAL, name) || is_in(&TUNING, name))
        };
        query.split('&').any(|pair| pair.contains('@') && !is_known(pair))
    }

    /// A message may name an option, but never shows a value.
    pub fn sort(query: &'a str) -> Result<Self> {
        let mut options = Self::default();
        for (pair, number) in query.split('&').zip(1..).filter(|(pair, _)| !pair.is_empty()) {
            let malformed =
                || invalid(&format!("its option number {number} is not one NAME=VALUE"), SEPARATE);
            let (name, value) =
                pair.split_once('=').filter(|(name, _)| is_name(name)).ok_or_else(malformed)?;
            if hides_an_essential_option(value) {
                return Err(malformed());
            }
            if !options.take(name, value)? {
                // In `a=1;w=2`, the second option would be ignored with the first, and not be named.
                if value.contains('=') && value.contains([';', '?', ',', ' ']) {
                    return Err(malformed());
                }
                check_harmless(name)?;
                options.ignored.push(name);
            }
        }
        if options.kept.iter().any(|(name, value)| is_in(&["tls", "ssl"], name) && value == "false") {
            let idle = options.kept.extract_if(.., |(name, _)| is_in(&RELAXATIONS, name));
            options.ignored.extend(idle.map(|(name, _)| name));
        }
        let value_of =
            |option| options.kept.iter().find(|(name, _)| is_in(&[option], name)).map(|(_, it)| it.as_str());
        mechanism::check(
            value_of("authMechanism"),
            value_of("authSource"),
            value_of("authMechanismProperties"),
        )?;
        Ok(options)
    }

    /// The query that the driver gets.
    pub fn query(&self) -> String {
        Vec::from_iter(self.kept.iter().map(|(name, value)| format!("{name}={value}"))).join("&")
    }

    /// Returns whether the option has a meaning here.
    fn take(&mut self, name: &'a str, value: &str) -> Result<bool> {
        let lower = value.to_ascii_lowercase();
        if is_in(&ALLOW_INVALID_HOSTNAMES, name) {
            let not_boolean = |_| invalid(&format!("{name} is neither true nor false"), "correct it");
            self.allow_invalid_hostnames = Some(lower.parse().map_err(not_boolean)?);
        } else if name.eq_ignore_ascii_case("authMechanism") && lower == "default" {
            // Compass writes this for what the driver does when no mechanism is given.
        } else if name.eq_ignore_ascii_case("authMechanism") {
            self.keep(name, mechanism::built_in(value)?)?;
        } else if is_in(&ESSENTIAL, name) {
            self.keep(name, if is_in(&BOOLEANS, name) { lower } else { value.to_owned() })?;
        } else if is_in(&TUNING, name) && is_understood(name, value) {
            self.kept.retain(|(earlier, _)| !earlier.eq_ignore_ascii_case(name));
            self.kept.push((name, value.to_owned()));
        } else {
            return Ok(false);
        }
        Ok(true)
    }

    fn keep(&mut self, name: &'a str, value: String) -> Result<()> {
        let earlier = self.kept.iter().find(|(earlier, _)| earlier.eq_ignore_ascii_case(name));
        match earlier.filter(|_| !name.eq_ignore_ascii_case("readPreferenceTags")) {
            Some((_, earlier)) if *earlier == value => {}
            Some(_) => return Err(invalid(&format!("it gives {name} two values"), "keep one")),
            None => self.kept.push((name, value)),
        }
        Ok(())
    }
}

const SEPARATE: &str = "separate the options with &, and percent-encode any & or = within a value";

/// In `w=majority;tls=true`, the driver would take all after the first `=` for one value, and connect without TLS.
pub fn hides_an_essential_option(text: &str) -> bool {
    let later_parts = text.split(|sign: char| ";?,#|/&".contains(sign) || sign.is_whitespace()).skip(1);
    let mut names = later_parts.filter_map(|part| Some(part.split_once('=')?.0));
    names.any(|name| is_name(name) && check_harmless(name).is_err())
}

fn is_name(text: &str) -> bool {
    text.chars().all(|it| it.is_ascii_alphanumeric() || "._-".contains(it))
}

fn is_understood(name: &str, value: &str) -> bool {
    // To other drivers, a pool size of 0 means no limit.
    ConnectionString::parse(format!("mongodb://host/?{name}={value}")).is_ok_and(|it| {
        it.max_pool_size != Some(0)
            && it.max_connecting != Some(0)
            && it.heartbeat_frequency.is_none_or(|pause| pause >= SHORTEST_HEARTBEAT)
    })
}

fn check_harmless(name: &str) -> Result<()> {
    if is_in(&TUNING, name) || is_in(&REVOCATION_CHECKS, name) || name.starts_with(STUDIO_3T_PREFIX) {
        return Ok(());
    }
    let lower = name.to_ascii_lowercase();
    let distance = |known: &str| strsim::damerau_levenshtein(&known.to_ascii_lowercase(), &lower);
    let nearest = ESSENTIAL.into_iter().chain(ALLOW_INVALID_HOSTNAMES).min_by_key(|known| distance(known));
    let fix = match nearest.filter(|known| distance(known) <= (known.len() / 3).min(2)) {
        Some(meant) => format!("write {meant}, or remove it"),
        None if SECURITY_PREFIXES.iter().any(|prefix| lower.starts_with(prefix))
 || ENCRYPTION_WORDS.iter().any(|word| lower.contains(word)) => {
            "it seems to be about TLS, authentication or a proxy, so it is not ignored. Remove it, or use an option that \
             docs/security.md lists"
                .to_owned()
        }
        None => return Ok(()),
    };
    Err(invalid(&format!("optail does not know its option {name}"), &fix))
}

fn is_in(names: &[&str], name: &str) -> bool {
    names.iter().any(|known| known.eq_ignore_ascii_case(name))
}

fn invalid(problem: &str, fix: &str) -> Failure {
    Failure::usage(Code::UriInvalid, format!("--uri is not valid: {problem}"), fix)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_options_of_other_drivers_are_set_aside() {
        let query = "ssl=True&socketTimeoutMS=5&&w=1&authMechanism=DEFAULT&maxPoolSize=0&w=majority&ssl=true\
                     &3t.sslTlsVersion=TLS&compressors=lz4&tlsDisableOCSPEndpointCheck=true&";
        let options = Options::sort(query).unwrap();
        assert_eq!(options.query(), "ssl=true&w=majority");
        assert_eq!(
            options.ignored,
            [
                "socketTimeoutMS",
                "maxPoolSize",
                "3t.sslTlsVersion",
                "compressors",
                "tlsDisableOCSPEndpointCheck"
            ]
        );
    }

    #[test]
    fn nothing_that_may_be_meant_to_secure_the_connection_is_ignored() {
        for (query, told) in [
            ("tsl=true", "write tls,"),
            ("tl=true", "write tls,"),
            ("tlsCAFiel=a", "write tlsCAFile,"),
            ("athSource=a", "write authSource,"),
            ("ssl_ca_certs=a", "its option ssl_ca_certs"),
            ("proxyHost=a", "its option proxyHost"),
            ("password=hunter", "its option password"),
            ("tls=true&tls=false", "gives tls two values"),
            ("timeoutMS=1;tls=true", "option number 1"),
            ("w=1&amp;tls=true", "option number 2"),
            ("tlsCertificateKeyFilePassword=a&hunter", "option number 2"),
        ] {
            let message = Options::sort(query).unwrap_err().to_string();
            assert!(message.contains(told) && !message.contains("hunter"), "{query}: {message}");
        }
    }
}
