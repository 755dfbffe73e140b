//! Notes when each snapshot job gets its turn, and spares it the sweep if its topics have no records yet.
//!
//! That is the usual case for a new stream, whose principal then need not be allowed to read its topics. A job that
//! follows a gap is never spared.

use tokio::sync::oneshot;

use super::context::SweepContext;
use super::topics::topics_of;
use crate::event::Timestamp;
use crate::failure::Result;
use crate::runtime::on_own_thread;
use crate::state::{CollectionSelector, Snapshots};

#[derive(Default)]
pub struct EmptyTopicsCheck {
    /// The number of the job, and whether its topics are empty.
    pending: Option<(u32, oneshot::Receiver<Result<bool>>)>,
}

impl EmptyTopicsCheck {
    /// The job does not wait for the answer. A late or failed one only leaves it its sweep.
    pub fn poll(&mut self, context: &SweepContext, snapshots: &mut Snapshots, time: Timestamp) {
        let Some(job) = snapshots.next_job_mut() else { return };
        if let Some((_, answer)) = self.pending.as_mut().filter(|(number, _)| *number == job.number) {
            job.has_empty_topics |= answer.try_recv() == Ok(Ok(true));
        }
        // A job for one collection follows a rename, and the records of what that replaced may still be on their way.
        if job.since.is_none() && job.selector.name().is_none() {
            let ((sender, answer), context, selector) =
                (oneshot::channel(), context.clone(), job.selector.clone());
            on_own_thread(move || async move { drop(sender.send(are_empty(&context, &selector))) });
            self.pending = Some((job.number, answer));
        }
        job.since.get_or_insert(time);
    }
}

fn are_empty(context: &SweepContext, selector: &CollectionSelector) -> Result<bool> {
    let topics = context.read_back.reader()?;
    for topic in topics_of(&context.settings, selector, &*topics)? {
        if !topics.is_empty(&topic.name)? {
            return Ok(false);
        }
    }
    Ok(true)
}
