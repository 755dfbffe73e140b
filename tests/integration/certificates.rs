//! A private certificate authority.

use std::fs;
use std::process::Command;
use std::sync::LazyLock;

use anyhow::Result;
use tempfile::TempDir;
use xtask::process::{run_tool, scratch_dir};

pub const CLIENT_SUBJECT: &str = "CN=client,O=clients";

static DIRECTORY: LazyLock<TempDir> = LazyLock::new(|| issue().expect("the openssl command works"));

/// `ca.crt` signed `server` and `client`, and `stranger.crt` neither. Each has a `.crt`, a `.key`, and both as `.pem`.
pub fn path(file: &str) -> String {
    DIRECTORY.path().join(file).display().to_string()
}

fn issue() -> Result<TempDir> {
    let directory = scratch_dir()?;
    let signed =
        "-CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1";
    for (name, subject, signing) in [
        ("ca", "/CN=ca", ""),
        ("stranger", "/CN=stranger", ""),
        ("server", "/O=servers/CN=server", signed),
        ("client", "/O=clients/CN=client", signed),
    ] {
        let request = format!(
            "req -x509 -newkey rsa:2048 -noenc -keyout {name}.key -out {name}.crt -subj {subject} {signing}"
        );
        run_tool(Command::new("openssl").current_dir(&directory).args(request.split_whitespace()))?;
        let file = |extension| directory.path().join(name).with_extension(extension);
        fs::write(file("pem"), [fs::read(file("key"))?, fs::read(file("crt"))?].concat())?;
    }
    Ok(directory)
}
