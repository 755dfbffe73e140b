//! Limits the time that one step of the check may take.

use std::time::Duration;

use crate::code::Code;
use crate::failure::{Failure, Result};

/// A little more than the longest that one request takes to fail by itself, with a better message.
const STEP_LIMIT: Duration = Duration::from_secs(12);

pub async fn with_timeout<T>(step: &str, work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(STEP_LIMIT, work).await.unwrap_or_else(|_| {
        Err(Failure::transient(
            Code::CheckTimedOut,
            format!("{step} took more than {} s", STEP_LIMIT.as_secs()),
            "look for a server that is frozen or overloaded, and try again",
        ))
    })
}
