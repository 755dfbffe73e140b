//! For `--repair`: passes the keys that do not match to the daemon, as many at a time as its checkpoint has room for.
//!
//! The daemon looks each key up again at its own place in the stream, so a finding that is out of date does no harm.

use std::collections::BTreeMap;

use tokio::runtime::Handle;

use super::finding::{Finding, Mismatch};
use super::steps::Verifier;
use super::wait::{until_delivered, with_retries};
use crate::control;
use crate::event::Timestamp;
use crate::failure::Result;
use crate::state::{Checkpoint, RecordKeyBytes, Repair, RepairKey};

pub struct Repairs<'a> {
    verifier: &'a Verifier<'a>,
    unsent: Repair,
    bytes: usize,
}

impl<'a> Repairs<'a> {
    /// A daemon that does not answer is better found now than after the comparison.
    pub async fn connect(verifier: &'a Verifier<'a>) -> Result<Self> {
        let state_dir = &verifier.settings.state_dir;
        control::ask_for_checkpoint(state_dir)
            .await
            .map_err(|error| control::unanswered(state_dir, &error))?;
        Ok(Self { verifier, unsent: Repair::new(String::new()), bytes: 0 })
    }

    /// Returns false for a finding that needs no repair. It blocks while the daemon has no room.
    pub fn add(
        &mut self,
        &Mismatch { namespace, full_key, verdict, is_shared, read_to, .. }: &Mismatch<'_>,
    ) -> Result<bool> {
        if verdict.finding <= Finding::Unverifiable {
            return Ok(false);
        }
        let mut partitions_by_key = BTreeMap::from([(full_key, Vec::new())]);
        for copy in &verdict.extra {
            let key = if copy.other_key.is_empty() { full_key } else { &copy.other_key };
            partitions_by_key.entry(key).or_default().push(copy.partition);
        }
        for (key, partitions) in partitions_by_key {
            let key =
                RepairKey { key: RecordKeyBytes(key.to_vec()), partitions: Some(partitions), is_shared };
            if self.unsent.collection != namespace || self.bytes + key.stored_bytes() > Repair::MAX_BYTES {
                Handle::current().block_on(self.send())?;
                self.unsent = Repair { read_to: read_to.cloned(), ..Repair::new(namespace.to_owned()) };
            }
            self.bytes += key.stored_bytes();
            self.unsent.keys.push(key);
        }
        Ok(true)
    }

    /// Returns once the daemon's checkpoint holds all keys so far.
    pub async fn send(&mut self) -> Result<()> {
        if self.unsent.keys.is_empty() {
            return Ok(());
        }
        let Verifier { settings, kafka, timeout, .. } = self.verifier;
        let without_room = |it: &Checkpoint| {
            (!it.sweeps.has_room_for_repair()).then(|| "carry out earlier repairs".to_owned())
        };
        until_delivered(kafka, Timestamp::ZERO, *timeout, || Ok(without_room)).await?;
        let ask = async || {
            let asked =
                control::ask_for_repair(&settings.state_dir, settings.name.clone(), self.unsent.clone())
                    .await;
            asked.map_err(|error| control::unanswered(&settings.state_dir, &error))?
        };
        with_retries(*timeout, ask).await?;
        (self.unsent.keys, self.bytes) = (Vec::new(), 0);
        Ok(())
    }
}
