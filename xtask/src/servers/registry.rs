//! Apicurio Registry, which keeps its schemas in memory and also speaks Confluent's API.

use std::fs::File;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tempfile::TempDir;
use ureq::http::Request;

use super::install::{self, Jvm};
use super::{Port, http_client, wait_until_listening};
use crate::process::{Process, scratch_dir};
use crate::wait_until;

pub struct Registry {
    _process: Process,
    port: Port,
    _dir: TempDir,
}

impl Registry {
    /// It refuses any schema that is not fully compatible with all earlier ones of its subject.
    pub fn start() -> Result<Self> {
        let (dir, port) = (scratch_dir()?, Port::reserve()?);
        let class_path = install::apicurio_jar()?.display().to_string();
        let mut java = Jvm::QuickStart.command(&class_path, "io.quarkus.runner.GeneratedMain")?;
        java.env("QUARKUS_HTTP_HOST", "127.0.0.1").env("QUARKUS_HTTP_PORT", port.number().to_string());
        // Its database in memory deadlocks, and then hands out ids twice, if two schemas are registered at once.
        java.env("QUARKUS_THREAD_POOL_MAX_THREADS", "1");
        let log_path = dir.path().join("log");
        let log = File::create(&log_path)?;
        let mut process = Process::spawn(java.current_dir(&dir).stdout(log.try_clone()?).stderr(log))?;
        wait_until_listening(&mut process, &port, &log_path)?;
        let registry = Self { _process: process, port, _dir: dir };
        let strictest = json!({ "compatibility": "FULL_TRANSITIVE" }).to_string();
        wait_until("the registry to answer", || {
            Ok(matches!(registry.ask("PUT", "config", &strictest), Ok((200, _))))
        })?;
        Ok(registry)
    }

    /// The root of Confluent's API.
    pub fn url(&self) -> String {
        format!("http://{}/apis/ccompat/v6", self.port.address())
    }

    /// The root of its own API, which its converter for Kafka Connect uses.
    pub fn own_url(&self) -> String {
        format!("http://{}/apis/registry/v2", self.port.address())
    }

    /// The status and the body of its answer.
    pub fn ask(&self, method: &str, path: &str, body: &str) -> Result<(u16, String)> {
        let request = Request::builder().method(method).uri(format!("{}/{path}", self.url()));
        let mut response = match body {
            "" => http_client().run(request.body(())?)?,
            _ => http_client()
                .run(request.header("Content-Type", "application/vnd.schemaregistry.v1+json").body(body)?)?,
        };
        Ok((response.status().as_u16(), response.body_mut().read_to_string()?))
    }

    pub fn get(&self, path: &str) -> Result<Value> {
        let (status, body) = self.ask("GET", path, "")?;
        ensure!(status == 200, "{path} gives {status}: {body}");
        Ok(serde_json::from_str(&body)?)
    }

    pub fn schema(&self, id: u32) -> Result<String> {
        Ok(self.get(&format!("schemas/ids/{id}"))?["schema"].as_str().context("no schema")?.to_owned())
    }

    /// Returns the status of the answer.
    pub fn register(&self, subject: &str, schema: &str) -> Result<u16> {
        Ok(self
            .ask("POST", &format!("subjects/{subject}/versions"), &json!({ "schema": schema }).to_string())?
            .0)
    }
}
