use crate::config::{Settings, Start};
use crate::event::GlobalPosition;
use crate::failure::Result;
use crate::mongo::Deployment;
use crate::source::{change_stream, oplog};

/// Finds `now` or `earliest`, by the source that the deployment was reached for.
pub async fn resolve_start(
    deployment: &Deployment,
    settings: &Settings,
    start: Start,
) -> Result<GlobalPosition> {
    match deployment.reads_oplog() {
        true => oplog::resolve_start(&deployment.topology().await?, start).await,
        false => change_stream::resolve_start(deployment, settings, start).await,
    }
}
