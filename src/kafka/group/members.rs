//! The members of the pool's group, as the group's coordinator lists them.

use std::time::Duration;

use rdkafka::TopicPartitionList;
use rdkafka::consumer::Consumer;
use rdkafka::producer::{BaseProducer, Producer};

use crate::failure::Result;
use crate::kafka::checkpoint::{CHECKPOINT_PARTITION, CheckpointTopic, Isolation};
use crate::kafka::client::{Clients, REQUEST_TIMEOUT, probe};

const ERROR_POLL_TIME: Duration = Duration::from_millis(500);

/// A daemon has as many group members as its `--pool-weight`.
pub struct GroupMember {
    pub daemon: String,
    /// Empty during a rebalance.
    pub slots: Vec<i32>,
}

/// Brokers silently leave out a group that the principal may not describe, or whose coordinator is away. So an
/// empty list is believed only once the coordinator has answered a question about the group.
pub fn list_members(clients: &Clients) -> Result<Vec<GroupMember>> {
    match list_group(clients)? {
        members if members.is_empty() => reach_coordinator(clients).and_then(|()| list_group(clients)),
        members => Ok(members),
    }
}

fn reach_coordinator(clients: &Clients) -> Result<()> {
    let (settings, mut any_partition) = (&clients.settings, TopicPartitionList::new());
    any_partition.add_partition(&settings.checkpoint_topic, CHECKPOINT_PARTITION);
    let reader = CheckpointTopic::new(clients).reader(Isolation::Uncommitted)?;
    let Err(error) = reader.committed_offsets(any_partition, REQUEST_TIMEOUT) else { return Ok(()) };
    // The request itself only times out. If the principal may not describe the group, a poll delivers that error.
    let error = reader.poll(ERROR_POLL_TIME).and_then(Result::err).unwrap_or(error);
    Err(reader.context().explain(settings, &format!("describe group {}", settings.pool_name()), &error))
}

fn list_group(clients: &Clients) -> Result<Vec<GroupMember>> {
    let (settings, name) = (&clients.settings, clients.settings.pool_name());
    let (client, action) =
        (clients.create::<BaseProducer<_>>(&clients.plain())?, format!("list group {name}"));
    let listed = client.client().fetch_group_list(Some(&name), REQUEST_TIMEOUT).map_err(|error| {
        // The request itself only times out, whatever is wrong with the connection.
        probe(clients, &action).err().unwrap_or_else(|| client.context().explain(settings, &action, &error))
    })?;
    let members = listed.groups().iter().flat_map(|group| group.members()).map(|member| GroupMember {
        daemon: member.client_id().to_owned(),
        slots: member.assignment().and_then(partitions_of_first_topic).unwrap_or_default(),
    });
    Ok(members.collect())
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
