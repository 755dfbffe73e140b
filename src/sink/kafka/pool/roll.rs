//! Who is in the pool, as the group's coordinator has it.

use rdkafka::producer::{BaseProducer, Producer};

use crate::failure::Result;
use crate::sink::kafka::KafkaOutput;
use crate::sink::kafka::client::REQUEST_TIMEOUT;

/// A daemon is as many of these as its weight.
pub struct PoolMember {
    pub daemon: String,
    /// None while the group deals them out anew.
    pub slots: Vec<i32>,
}

impl KafkaOutput {
    pub fn pool_members(&self) -> Result<Vec<PoolMember>> {
        let (settings, name) = (&self.clients.settings, self.clients.settings.pool_name());
        let probe: BaseProducer<_> = self.clients.create(&self.clients.plain())?;
        let listed = probe.client().fetch_group_list(Some(&name), REQUEST_TIMEOUT);
        let listed = listed
            .map_err(|error| probe.context().explain(settings, &format!("list group {name}"), &error))?;
        let members = listed.groups().iter().flat_map(|group| group.members()).map(|member| PoolMember {
            daemon: member.client_id().to_owned(),
            slots: member.assignment().and_then(partitions_of_first_topic).unwrap_or_default(),
        });
        Ok(members.collect())
    }
}

/// The consumer protocol's assignment: a version, a count of topics, and for each its name and its partitions.
fn partitions_of_first_topic(assignment: &[u8]) -> Option<Vec<i32>> {
    let (_version, rest) = assignment.split_first_chunk::<2>()?;
    let (topics, rest) = rest.split_first_chunk()?;
    let (name_bytes, rest) = rest.split_first_chunk().filter(|_| i32::from_be_bytes(*topics) > 0)?;
    let (count, rest) = rest.get(u16::from_be_bytes(*name_bytes).into()..)?.split_first_chunk()?;
    let partitions = rest.as_chunks().0.get(..u32::from_be_bytes(*count) as usize)?;
    Some(partitions.iter().map(|&bytes| i32::from_be_bytes(bytes)).collect())
}
