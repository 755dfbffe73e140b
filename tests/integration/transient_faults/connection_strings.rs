//! URIs as applications have them.

use anyhow::Result;

use crate::check::check;
use crate::fixtures::*;

#[test]
fn options_that_mean_nothing_here_are_ignored_by_name() -> Result<()> {
    let options = "uuidRepresentation=standard&socketTimeoutMS=1&timeoutMS=1&serverSelectionTryOnce=false\
                   &waitQueueMultiple=5&tlsDisableOCSPEndpointCheck=true&maxPoolSize=0";
    let stream =
        Stream::through(&REPLICA_SET, &format!("{}&{options}&retryWrites=true&", REPLICA_SET.uri()))?;
    stream.insert(0..1)?;
    let names = Vec::from_iter(options.split('&').filter_map(|pair| Some(pair.split_once('=')?.0)));
    let names = format!(": {}", names.join(", "));
    assert_eq!(
        ids(&stream.optail.catch_up(&[])?.reports("uri-option-ignored", &["WARN", &names])?.events()?),
        [0]
    );
    check(&stream.optail, &[], 0)?.warns("uri-option-ignored", &[&names])?;
    Ok(())
}

#[test]
fn a_misspelt_tls_or_authentication_option_is_refused_by_name() -> Result<()> {
    for (misspelt, meant) in [("tsl", "tls"), ("tlsCAFiel", "tlsCAFile"), ("authSorce", "authSource")] {
        let run = optail()?.spawn(&["--uri", &format!("{}&{misspelt}=true", REPLICA_SET.uri())])?;
        run.fails_with(2, "uri-invalid", &[misspelt, &format!(" {meant},")])?;
    }
    Ok(())
}

#[test]
fn a_uri_that_asks_for_tls_in_a_wrong_way_never_connects_in_plaintext() -> Result<()> {
    let stream = Stream::new()?;
    for wish in [
        "?w=majority;tls=true",
        "?w=majority,ssl=true",
        "?appName=x;tls=true",
        "?retryWrites=true&w=majority?tls=true",
        "?authSource=admin tls=true",
        "?useSSL=true",
        "?requireTLS=true",
        "?enableTls=true",
        "app&tls=true",
        "tls=true",
    ] {
        let uri = format!("mongodb://{}/{wish}", REPLICA_SET.members[0].address());
        stream.optail.spawn(&["--uri", &uri, "--until", "now"])?.fails_with(2, "uri-invalid", &[])?;
    }
    Ok(())
}

#[test]
fn options_that_do_not_ask_for_tls_connect_without_it() -> Result<()> {
    for options in [
        "tlsAllowInvalidHostnames=false",
        "tls=false&tlsInsecure=false",
        "tlsAllowInvalidCertificates=false&ssl=false",
        "heartbeatFrequencyMS=100&maxConnecting=0&appName=team;env=prod",
    ] {
        let stream = Stream::through(&REPLICA_SET, &format!("{}&{options}", REPLICA_SET.uri()))?;
        stream.insert(0..1)?;
        assert_eq!(ids(&stream.optail.catch_up(&[])?.events()?), [0], "{options}");
    }
    Ok(())
}
