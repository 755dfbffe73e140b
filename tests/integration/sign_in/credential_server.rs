//! What an identity provider, or a cloud's source of credentials, answers.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::Result;
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use serde_json::json;

use crate::http_server::HttpServer;

fn unix_seconds() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).expect("it is past 1970").as_secs()
}

/// An unsigned JWT of the user `optail` that lasts at least this long. With a negative lifetime it has expired.
pub fn jwt(scope: &str, lifetime_seconds: i64) -> String {
    let expiry = unix_seconds().saturating_add_signed(lifetime_seconds + 1);
    let claims =
        json!({ "sub": "optail", "scope": scope, "exp": expiry, "jti": rand::random::<u64>().to_string() });
    let parts =
        [json!({ "alg": "none" }), claims].map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string()));
    parts.join(".") + "."
}

/// A role's credentials, as ECS and EKS serve them. The key's id holds their expiry, and the secret holds the id, so that
/// a server can check both without asking anyone.
pub fn aws_role(lifetime: Duration) -> Result<HttpServer> {
    HttpServer::start(false, move |_| {
        let expiry = unix_seconds() + lifetime.as_secs();
        let expiration = bson::DateTime::from_millis(expiry as i64 * 1000).try_to_rfc3339_string();
        let credentials = json!({
            "AccessKeyId": format!("ASIA{expiry}"),
            "SecretAccessKey": format!("sesame/ASIA{expiry}"),
            "Token": "sesame/session+token==",
            "Expiration": expiration.expect("the year has four digits"),
        });
        (200, credentials.to_string())
    })
}
