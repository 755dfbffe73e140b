//! Why a producer keeps sending a batch again.
//!
//! librdkafka retries without end, and tells why only in its debug log. The lines that are read here are:
//!
//! ```text
//! BROKER: TOPIC [0]: MessageSet with 2 message(s) (MsgId 7, BaseSeq 6) delivered
//! BROKER: TOPIC [0]: MessageSet with 2 message(s) (MsgId 7, BaseSeq 6) encountered error: ERROR (actions ...)
//! ```

use std::collections::HashMap;

const LOST_CONNECTION: &str = "Local: Broker transport failure";

/// A broker that goes down costs a batch only one connection, as the batch then waits until the broker is back. So this
/// many lost connections point at the batch itself.
const MAX_LOST_CONNECTIONS: u32 = 4;

/// By partition, the errors since its last delivery.
#[derive(Default)]
pub struct ProduceRetries(HashMap<String, Errors>);

#[derive(Default)]
struct Errors {
    latest: String,
    lost_connections: u32,
    /// The id of the partition's first undelivered message. Later batches fail along with that message's batch, so
    /// their errors are not counted.
    first_message: Option<u64>,
}

impl ProduceRetries {
    pub const DEBUG_CONTEXT: &str = "msg";
    pub const LOG_FACILITY: &str = "MSGSET";

    /// Returns whether the line tells of a delivery.
    pub fn note(&mut self, line: &str) -> bool {
        let Some((source, batch)) = line.split_once(": MessageSet with ") else { return false };
        let partition = source.rsplit_once(": ").map_or(source, |(_broker, partition)| partition);
        if batch.ends_with(" delivered") {
            self.0.remove(partition);
            return true;
        }
        let message = between(batch, "(MsgId ", ",").and_then(|id| id.parse::<u64>().ok());
        if let (Some(message), Some(error)) = (message, between(batch, " encountered error: ", " (actions "))
        {
            let errors = self.0.entry(partition.to_owned()).or_default();
            if errors.first_message.is_none_or(|first| message <= first) {
                (errors.first_message, errors.latest) = (Some(message), error.to_owned());
                errors.lost_connections += u32::from(error == LOST_CONNECTION);
            }
        }
        false
    }

    pub fn keeps_losing_connection(&self) -> bool {
        self.0.values().any(|errors| errors.lost_connections >= MAX_LOST_CONNECTIONS)
    }

    pub fn cause(&self) -> Option<String> {
        self.0.iter().next().map(|(partition, errors)| format!("topic {partition}: {}", errors.latest))
    }
}

fn between<'a>(text: &'a str, before: &str, after: &str) -> Option<&'a str> {
    Some(text.split_once(before)?.1.split_once(after)?.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn line(message: u64, outcome: &str) -> String {
        format!(
            "[thrd:b:9092/1]: b:9092/1: t [0]: MessageSet with 1 message(s) (MsgId {message}, BaseSeq 0) {outcome}"
        )
    }

    #[test]
    fn a_lost_connection_counts_once_however_many_batches_were_on_it_and_until_a_delivery() {
        let (mut retries, lost) =
            (ProduceRetries::default(), format!("encountered error: {LOST_CONNECTION} (actions Retry)"));
        for _ in 0..MAX_LOST_CONNECTIONS {
            assert!(!retries.keeps_losing_connection());
            (1..=5).for_each(|message| assert!(!retries.note(&line(message, &lost))));
        }
        assert!(retries.keeps_losing_connection());
        assert_eq!(retries.cause(), Some(format!("topic t [0]: {LOST_CONNECTION}")));
        assert!(retries.note(&line(1, "delivered")));
        assert!(!retries.keeps_losing_connection() && retries.cause().is_none());
    }
}
