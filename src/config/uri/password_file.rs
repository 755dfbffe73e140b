//! A password that may be rotated while the daemon runs.

use std::path::PathBuf;

use tokio::sync::watch;
use tracing::{info, warn};

use crate::code::Code;
use crate::config::secret;

/// Its clones share the password that was last read.
#[derive(Clone)]
pub struct PasswordFile {
    flag: &'static str,
    path: PathBuf,
    password: watch::Sender<String>,
}

impl PasswordFile {
    /// `None` unless `password` came from a regular file: a pipe cannot be read twice.
    pub fn of(flag: &'static str, path: Option<&PathBuf>, password: Option<&String>) -> Option<Self> {
        let path = path.filter(|path| path.is_file())?.clone();
        Some(Self { flag, path, password: watch::Sender::new(password?.clone()) })
    }

    pub fn password(&self) -> String {
        self.password.borrow().clone()
    }

    /// Keeps the password that it has if the file cannot be read.
    pub fn reload(&self) {
        match secret::read(self.flag, None, Some(&self.path)) {
            Ok(Some(password)) if self.password.send_replace(password.clone()) != password => {
                info!(
                    code = %Code::PasswordChanged,
                    "--{}-file has changed; authenticating with the new password",
                    self.flag
                );
            }
            Ok(_) => {}
            Err(failure) => {
                warn!(code = %failure.code, "{}; keeping the password that it held before", failure.cause)
            }
        }
    }
}
