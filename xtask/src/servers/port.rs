//! Loopback ports that stay reserved while their server restarts.

use std::fs::{self, File};
use std::net::TcpListener;
use std::ops::Range;

use anyhow::{Context, Result};

/// Below the ports that the kernel hands to outgoing connections, and clear of MongoDB's own.
const PORTS: Range<u16> = 20_000..27_000;

pub struct Port {
    number: u16,
    _lock: File,
}

impl Port {
    pub fn reserve() -> Result<Self> {
        let locks = super::install::cache_dir()?.join("ports");
        fs::create_dir_all(&locks)?;
        // A random start, so that a client of a server that is gone seldom finds a new one there.
        let first = rand::random_range(PORTS);
        (first..PORTS.end)
            .chain(PORTS.start..first)
            .find_map(|number| {
                let lock = File::create(locks.join(number.to_string())).ok()?;
                lock.try_lock().ok()?;
                TcpListener::bind(("127.0.0.1", number)).ok()?;
                Some(Self { number, _lock: lock })
            })
            .with_context(|| format!("no free port in {PORTS:?}"))
    }

    pub fn number(&self) -> u16 {
        self.number
    }

    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.number)
    }
}
