//! The driver's client. A client keeps the password and the TLS files that it was built with, so it is replaced when
//! those may have been rotated.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use mongodb::Client;
use mongodb::error::Result;
use mongodb::options::{ClientOptions, Tls};
use tracing::warn;

use super::clock::Clock;
use super::sign_in;
use crate::code::Code;
use crate::config::ConnectionSettings;

/// All that a client is built from.
#[derive(Clone)]
pub struct ClientSettings {
    pub options: ClientOptions,
    /// Its password file overrides the password in `options`.
    pub connection: ConnectionSettings,
    /// All clients of one deployment share it.
    pub clock: Clock,
}

impl ClientSettings {
    fn build(&self) -> Result<Client> {
        let mut options = self.options.clone();
        if let Some(credential) = &mut options.credential {
            sign_in::complete(credential, &self.connection);
        }
        Client::with_options(options)
    }

    fn tls_file_times(&self) -> Vec<SystemTime> {
        let Some(Tls::Enabled(tls)) = &self.options.tls else { return Vec::new() };
        let files = tls.ca_file_path.iter().chain(&tls.cert_key_file_path);
        files.filter_map(|file| file.metadata().and_then(|metadata| metadata.modified()).ok()).collect()
    }
}

pub struct RenewableClient {
    settings: ClientSettings,
    current: Mutex<Built>,
}

struct Built {
    client: Client,
    /// The modification times of the TLS files that the client has loaded.
    tls_file_times: Vec<SystemTime>,
}

impl Built {
    fn from(settings: &ClientSettings) -> Result<Self> {
        // The times are read first, so that a file which changes meanwhile is loaded again.
        Ok(Self { tls_file_times: settings.tls_file_times(), client: settings.build()? })
    }
}

impl RenewableClient {
    pub fn new(settings: ClientSettings) -> Result<Self> {
        Ok(Self { current: Mutex::new(Built::from(&settings)?), settings })
    }

    pub fn options(&self) -> &ClientOptions {
        &self.settings.options
    }

    pub fn clock(&self) -> &Clock {
        &self.settings.clock
    }

    pub fn current(&self) -> Client {
        self.lock().client.clone()
    }

    /// Takes effect in the clients that are built afterwards.
    pub fn reload_credentials(&self) {
        sign_in::forget_credentials(&self.settings.connection);
        self.settings.connection.reload_password();
    }

    /// A new client that does not replace the current one.
    pub fn spare(&self) -> Result<Client> {
        self.settings.build()
    }

    /// Later calls use a new client, which loads the TLS files again.
    pub fn renew(&self) {
        match Built::from(&self.settings) {
            Ok(built) => *self.lock() = built,
            Err(error) => {
                warn!(
                    code = %Code::MongodbTlsInvalid,
                    "the TLS files in --uri cannot be loaded again: {}",
                    error.kind
                )
            }
        }
    }

    pub fn has_stale_tls_files(&self) -> bool {
        self.settings.tls_file_times() != self.lock().tls_file_times
    }

    fn lock(&self) -> MutexGuard<'_, Built> {
        self.current.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
