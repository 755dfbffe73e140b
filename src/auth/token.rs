use std::sync::Arc;

use crate::failure::Result;

/// Gives a secret as it is now. One from a file is read at every call, so that it can be rotated.
pub type ReadSecret = Arc<dyn Fn() -> Result<String> + Send + Sync>;

/// A bearer token.
#[derive(Clone)]
pub struct Token {
    pub value: String,
    /// In Unix milliseconds, by this host's clock.
    pub expires_at: u64,
}

/// Whether the text can be sent as a token. An error page or a JSON document cannot.
pub fn is_token(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic() && !b"<>{}\"".contains(&byte))
}
