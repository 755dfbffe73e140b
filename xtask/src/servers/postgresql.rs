use std::fs::{self, File};
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::Result;
use serde_json::Value;
use tempfile::TempDir;

use super::{Port, install, wait_until_listening};
use crate::process::{Process, run_tool, scratch_dir};
use crate::wait_until;

/// The user and the group that the server runs as, in place of root.
const NOBODY: u32 = 65_534;

pub struct PostgreSql {
    _process: Process,
    port: Port,
    _dir: TempDir,
}

impl PostgreSql {
    /// Its user and its database are both `postgres`, and it takes any password.
    pub fn start() -> Result<Self> {
        let (dir, port, programs) = (scratch_dir()?, Port::reserve()?, install::postgresql_programs()?);
        let (data, log_path) = (dir.path().join("data"), dir.path().join("log"));
        let user = nix::unistd::geteuid().is_root().then_some(NOBODY);
        fs::create_dir(&data)?;
        chown(&data, user, user)?;
        let program = |name| {
            let mut command = Command::new(programs.join(name));
            user.into_iter().for_each(|user| _ = command.uid(user).gid(user));
            command.current_dir(&data).arg("-D").arg(&data);
            command
        };
        run_tool(program("initdb").args([
            "--username=postgres",
            "--auth=trust",
            "--no-locale",
            "-EUTF8",
            "--no-sync",
        ]))?;
        let mut server = program("postgres");
        server.args(["-h", "127.0.0.1", "-p", &port.number().to_string(), "-k", "", "-F"]);
        // Shared memory of the usual kind would outlast a server that is killed.
        server.args(["-c", "dynamic_shared_memory_type=mmap", "-c", "timezone=UTC"]);
        let mut process = Process::spawn(server.stderr(File::create(&log_path)?))?;
        wait_until_listening(&mut process, &port, &log_path)?;
        let server = Self { _process: process, port, _dir: dir };
        wait_until("PostgreSQL to answer", || Ok(server.psql("SELECT 1").is_ok()))?;
        Ok(server)
    }

    pub fn address(&self) -> String {
        self.port.address()
    }

    /// What psql prints for a statement, as a table.
    pub fn psql(&self, statement: &str) -> Result<String> {
        self.run(&["--command", statement])
    }

    /// Each row as an object.
    pub fn rows(&self, query: &str) -> Result<Vec<Value>> {
        let statement = format!("SELECT coalesce(json_agg(q), '[]') FROM ({query}) q");
        Ok(serde_json::from_str(&self.run(&["--tuples-only", "--no-align", "--command", &statement])?)?)
    }

    fn run(&self, arguments: &[&str]) -> Result<String> {
        let mut psql = Command::new(install::postgresql_programs()?.join("psql"));
        psql.arg(format!("postgresql://postgres@{}/postgres", self.address()))
            .env("PGCLIENTENCODING", "UTF8");
        run_tool(psql.arg("--no-psqlrc").args(arguments))
    }
}
