//! `optail snapshot`.

use tracing::info;

use crate::admin::control;
use crate::config::Settings;
use crate::failure::{Failure, Result};
use crate::route::Pattern;

pub async fn request(settings: &Settings, patterns: Vec<Pattern>) -> Result<()> {
    let unreachable = |error| {
        Failure::lasting(
            format!("no daemon answers in the state folder {}: {error}", settings.state_dir.display()),
            "give the --state-dir of a running `optail run`, as the user who runs it",
        )
    };
    let collections =
        control::ask_for_snapshot(&settings.state_dir, patterns).await.map_err(unreachable)??;
    info!(
        "the daemon has taken on the snapshot; collections: {collections}. Its log tells how far it has come"
    );
    Ok(())
}
