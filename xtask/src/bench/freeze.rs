//! The delay of an event while a member is frozen.

use anyhow::Result;
use bson::doc;
use xtask::daemon::Optail;
use xtask::servers::ReplicaSetPlan;

use super::delay::{GENTLE_PACE, Probes};
use super::report::Report;

const WRITES: u32 = 200;

pub fn run(optail: &Optail, report: &mut Report) -> Result<()> {
    let mut replica_set = ReplicaSetPlan::of(3).start()?;

    for (frozen, role) in [(2, "one secondary"), (1, "the other secondary"), (0, "the primary")] {
        let primary = usize::from(frozen == 0);
        let probes = Probes::new(replica_set.members[primary].client().clone(), doc! {});
        let mut run = probes.spawn(&optail.on_another_host()?, &["--uri", &replica_set.uri()])?;
        run.wait_until_streaming()?;
        replica_set.members[frozen].freeze()?;
        replica_set.elect(primary)?;
        let worst = probes.delays(WRITES, GENTLE_PACE)?.percentile(100);
        report.at_most(&format!("worst delay in ms with {role} frozen"), worst, 1000.0);
        replica_set.members[frozen].thaw()?;
        replica_set.mark_on_all()?;
    }
    Ok(())
}
