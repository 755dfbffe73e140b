//! The delay of an event while a member is frozen.

use anyhow::Result;
use bson::doc;
use xtask::daemon::Optail;
use xtask::servers::SetPlan;

use super::Targets;
use super::delay::Arrivals;

const WRITES: usize = 200;

pub fn run(optail: &Optail, targets: &mut Targets) -> Result<()> {
    let mut set = SetPlan::of(3).start()?;
    let arrivals = Arrivals::of(optail, &["--uri", &set.uri()])?;

    for (frozen, role) in [(2, "one secondary"), (1, "the other secondary"), (0, "the primary")] {
        set.members[frozen].freeze()?;
        let primary = usize::from(frozen == 0);
        set.elect(primary)?;
        let client = set.members[primary].client();
        let worst = arrivals.delays(client, WRITES, &doc! {})?[WRITES - 1];
        targets.at_most(&format!("worst delay in ms with {role} frozen"), worst, 1000.0);
        set.members[frozen].thaw()?;
        set.mark_on_all()?;
    }
    Ok(())
}
