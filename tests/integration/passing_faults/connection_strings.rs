//! URIs as applications have them.

use anyhow::Result;

use crate::fixtures::*;

#[test]
fn options_that_mean_nothing_here_are_ignored_by_name() -> Result<()> {
    let options = "uuidRepresentation=standard&socketTimeoutMS=1&timeoutMS=1&serverSelectionTryOnce=false\
                   &waitQueueMultiple=5&tlsDisableOCSPEndpointCheck=true&maxPoolSize=0";
    let stream = Stream::through(&SET, &format!("{}&{options}&retryWrites=true&", SET.uri()))?;
    stream.insert(0..1)?;
    let names = Vec::from_iter(options.split('&').filter_map(|pair| Some(pair.split_once('=')?.0)));
    let warning =
        format!("WARN ignoring options of --uri that mean nothing to optail: {}\n", names.join(", "));
    assert_eq!(ids(&stream.optail.catch_up(&[])?.says(&[&warning])?.events()?), [0]);
    let findings = stream.optail.check(&[])?.exits_with(0)?.output()?;
    assert!(findings.contains(&names.join(", ")), "{findings}");
    Ok(())
}

#[test]
fn a_misspelt_tls_or_authentication_option_is_refused_by_name() -> Result<()> {
    for (misspelt, meant) in [("tsl", "tls"), ("tlsCAFiel", "tlsCAFile"), ("authSorce", "authSource")] {
        let run = optail()?.spawn(&["--uri", &format!("{}&{misspelt}=true", SET.uri())])?;
        run.exits_with(2)?.says(&[&format!("its option {misspelt}"), &format!("write {meant},")])?;
    }
    Ok(())
}
