//! The cluster's logical clock. A server refuses to wait for a time that it has not heard of, and takes one only
//! with the signature of another server. So optail passes on what it hears.

use std::sync::Arc;

use bson::doc;
use mongodb::ClusterTime;
use tokio::sync::watch;

use crate::failure::Result;
use crate::source::member::Member;

/// The latest time heard from any server.
#[derive(Clone, Default)]
pub struct Clock(Arc<watch::Sender<Option<ClusterTime>>>);

impl Clock {
    pub fn hear(&self, time: Option<ClusterTime>) {
        self.0.send_modify(|latest| *latest = latest.take().max(time));
    }

    pub fn latest(&self) -> Option<ClusterTime> {
        self.0.borrow().clone()
    }

    /// Afterwards both know the later of their times. It writes nothing.
    pub async fn exchange_with(&self, member: &Member) -> Result<()> {
        let latest = self.latest();
        let ping = member.call(member.patience(), |client| async move {
            let mut session = client.start_session().await?;
            latest.iter().for_each(|time| session.advance_cluster_time(time));
            client.database("admin").run_command(doc! { "ping": 1 }).session(&mut session).await?;
            Ok(session.cluster_time().cloned())
        });
        ping.await.map(|time| self.hear(time))
    }
}
