//! `optail snapshot`.

use tracing::info;

use crate::config::Settings;
use crate::control;
use crate::event::Pattern;
use crate::failure::Result;

pub async fn request(settings: &Settings, patterns: Vec<Pattern>) -> Result<()> {
    let unreachable = |error| control::unanswered(&settings.state_dir, &error);
    let collections =
        control::ask_for_snapshot(&settings.state_dir, patterns).await.map_err(unreachable)??;
    info!(
        "the daemon has taken on the snapshot; collections: {collections}. Its log tells how far it has come"
    );
    Ok(())
}
