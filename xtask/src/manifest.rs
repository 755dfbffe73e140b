//! Checks a Kubernetes manifest with a real API server. There is no node, so no pod runs.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use xtask::process::{Process, run_tool, scratch_dir};
use xtask::servers::Port;
use xtask::wait_until;

pub fn check(manifest: &Path) -> Result<()> {
    let scratch = scratch_dir()?;
    let dir = scratch.path();
    let (store, peers, api) = (Port::reserve()?, Port::reserve()?, Port::reserve()?);
    let token = hex::encode(rand::random::<[u8; 16]>());
    fs::write(dir.join("tokens.csv"), format!("{token},checker,checker,system:masters\n"))?;
    run_tool(Command::new("openssl").current_dir(dir).args(["genrsa", "-out", "accounts.key", "2048"]))?;

    let log_path = dir.join("servers.log");
    let log = File::options().create(true).append(true).open(&log_path)?;
    let start = |program: &str, flags: &[&str]| {
        let mut command = Command::new(program);
        Process::spawn(command.current_dir(dir).args(flags).stdout(log.try_clone()?).stderr(log.try_clone()?))
    };
    let store_url = format!("http://{}", store.address());
    let mut etcd = start(
        "etcd",
        &[
            &format!("--listen-client-urls={store_url}"),
            &format!("--advertise-client-urls={store_url}"),
            &format!("--listen-peer-urls=http://{}", peers.address()),
        ],
    )?;
    let mut server = start(
        "kube-apiserver",
        &[
            &format!("--etcd-servers={store_url}"),
            &format!("--secure-port={}", api.number()),
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            // The others refuse a loopback address.
            "--endpoint-reconciler-type=none",
            "--cert-dir=.",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--service-account-issuer=https://127.0.0.1",
            "--service-account-key-file=accounts.key",
            "--service-account-signing-key-file=accounts.key",
        ],
    )?;

    let kubectl = |arguments: &[&str]| {
        let mut kubectl = Command::new("kubectl");
        // Never the settings of a real cluster.
        kubectl.env("HOME", dir).env_remove("KUBECONFIG");
        kubectl.args(["--server", &format!("https://{}", api.address()), "--token", &token]);
        kubectl.arg("--certificate-authority").arg(dir.join("apiserver.crt"));
        run_tool(kubectl.args(arguments))
    };
    wait_until("the API server", || {
        let running = etcd.exit_status()?.is_none() && server.exit_status()?.is_none();
        ensure!(running, "a server has ended:\n{}", fs::read_to_string(&log_path)?);
        Ok(kubectl(&["get", "namespace", "default"]).is_ok())
    })?;
    kubectl(&["label", "namespace", "default", "pod-security.kubernetes.io/warn=restricted"])?;
    let file = manifest.display().to_string();
    print!("{}", kubectl(&["create", "--validate=strict", "--warnings-as-errors", "--filename", &file])?);
    Ok(())
}
