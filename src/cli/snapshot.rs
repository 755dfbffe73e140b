//! `optail snapshot`.

use tracing::info;

use crate::code::Code;
use crate::config::{PatternList, Settings};
use crate::control;
use crate::failure::{Failure, Result};
use crate::matcher::MatchExpression;

/// The filter is stored in the checkpoint, once for each collection that is being read.
const MAX_FILTER_BYTES: usize = 6000;

pub async fn request(settings: &Settings, lists: &[PatternList], json: Option<&str>) -> Result<()> {
    let filter = json.map(filter).transpose()?;
    let ask = async |patterns| {
        let asked = control::ask_for_snapshot(&settings.state_dir, patterns, filter.clone()).await;
        asked.map_err(|error| control::unanswered(&settings.state_dir, &error))
    };
    let names = Vec::from_iter(lists.iter().flat_map(PatternList::literally).cloned());
    let items = Vec::from_iter(lists.iter().flat_map(PatternList::items).cloned());
    let may_be_lists = names != items;
    // The daemon refuses a whole request if a name in it matches nothing, so it can tell a name from a list.
    let collections = match ask(names).await? {
        Err(failure) if may_be_lists && !failure.is_transient() => ask(items).await??,
        answer => answer?,
    };
    info!(
        code = %Code::SnapshotRequested,
        collections,
        "the daemon has accepted the snapshot request; collections: {collections}. Its log tells how far it has come"
    );
    Ok(())
}

fn filter(json: &str) -> Result<MatchExpression> {
    let too_long = || format!("keep it to {MAX_FILTER_BYTES} bytes, and ask several times if it takes more");
    Some(json)
        .filter(|json| json.len() <= MAX_FILTER_BYTES)
        .ok_or_else(too_long)
        .and_then(str::parse)
        .map_err(|fix| Failure::usage(Code::SettingInvalid, "--where is refused", fix))
}
