//! IAM access control of Amazon MSK. A token is a presigned URL for the action `kafka-cluster:Connect`, in base64url.
//! Nothing is sent to that URL: the broker checks its signature.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use aws_credential_types::Credentials;
use aws_sigv4::http_request::{SignableBody, SignableRequest, SignatureLocation, SigningSettings, sign};
use aws_sigv4::sign::v4::SigningParams;
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::aws;
use super::renewal::TokenSource;
use super::token::Token;
use crate::code::Code;
use crate::failure::{Failure, Result};

/// As in AWS's own signers.
const LIFETIME: Duration = Duration::from_secs(900);

const USER_AGENT: &str = concat!("optail/", env!("CARGO_PKG_VERSION"));
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

pub struct MskIam {
    /// The cluster's region, if the brokers' names have it. It need not be the region that this host is in.
    region: Option<String>,
}

impl MskIam {
    pub fn new(brokers: &str) -> Self {
        let region_of = |broker: &str| {
            let broker = broker.to_ascii_lowercase();
            let (name, _) = broker.split_once(".amazonaws.com")?;
            let (name, region) = name.rsplit_once('.')?;
            (name.ends_with(".kafka") || name.ends_with(".kafka-serverless")).then(|| region.to_owned())
        };
        Self { region: brokers.split(',').find_map(region_of) }
    }

    async fn region(&self) -> Result<String> {
        if let Some(region) = &self.region {
            return Ok(region.clone());
        }
        aws::configured_region().await.map(|region| region.to_string()).ok_or_else(|| {
            Failure::usage(
                Code::CredentialsIncomplete,
                "--kafka-msk-iam needs the cluster's region, and the names in --kafka do not show it",
                "set AWS_REGION",
            )
        })
    }
}

impl TokenSource for MskIam {
    fn fetch(&self) -> Result<Token> {
        let (region, credentials) =
            aws::block_on(async { Ok((self.region().await?, aws::credentials(aws::LONG_WAIT).await?)) })?;
        presign(credentials, &region, SystemTime::now()).map_err(|error| {
            Failure::usage(
                Code::SettingInvalid,
                format!("cannot sign in to MSK in the region {region:?}: {error}"),
                "set AWS_REGION to a name such as eu-west-1",
            )
        })
    }

    fn forget(&self) {
        aws::forget_credentials();
    }

    fn fix_for_rejection(&self) -> &'static str {
        "check that --kafka names the cluster's IAM listener (port 9098, or 9198 if public), that the role's policy \
         allows kafka-cluster:Connect on the cluster, AWS_REGION if the brokers' names lack it, and this host's clock"
    }
}

fn presign(
    credentials: Credentials,
    region: &str,
    now: SystemTime,
) -> Result<Token, Box<dyn std::error::Error>> {
    let expiry = credentials.expiry().map_or(now + LIFETIME, |expiry| expiry.min(now + LIFETIME));
    let mut settings = SigningSettings::default();
    settings.signature_location = SignatureLocation::QueryParams;
    settings.expires_in = Some(LIFETIME);
    let identity = credentials.into();
    let signer = SigningParams::builder().identity(&identity).region(region).name("kafka-cluster");
    let signer = signer.time(now).settings(settings).build()?.into();

    let mut url = format!("https://kafka.{region}.amazonaws.com/?Action=kafka-cluster%3AConnect");
    let request = SignableRequest::new("GET", &url, std::iter::empty(), SignableBody::Bytes(&[]))?;
    let (signed, _) = sign(request, &signer)?.into_parts();
    let parameters = signed.params().iter().map(|(name, value)| (*name, value.as_ref()));
    // The user agent is not signed.
    for (name, value) in parameters.chain([("User-Agent", USER_AGENT)]) {
        url += &format!("&{name}={}", utf8_percent_encode(value, RESERVED));
    }
    let expires_at = expiry.duration_since(UNIX_EPOCH)?.as_millis().try_into()?;
    Ok(Token { value: BASE64_URL_SAFE_NO_PAD.encode(url), expires_at })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    /// The expected URLs are those of AWS's aws-msk-iam-sasl-signer-python 1.0.2, for the same keys and time.
    #[test]
    fn a_token_equals_that_of_awss_own_signer() {
        let common = "https://kafka.eu-west-1.amazonaws.com/?Action=kafka-cluster%3AConnect\
            &X-Amz-Algorithm=AWS4-HMAC-SHA256\
            &X-Amz-Credential=AKIDMADEUP%2F20260101%2Feu-west-1%2Fkafka-cluster%2Faws4_request\
            &X-Amz-Date=20260101T000000Z&X-Amz-Expires=900&X-Amz-SignedHeaders=host";
        for (session, rest) in [
            (None, "X-Amz-Signature=770bde33a22efaa6df5f1ff0b01f16c96f032abf014b40ccbe02b08ab7380e06"),
            (
                Some("made/up+session==".to_owned()),
                "X-Amz-Security-Token=made%2Fup%2Bsession%3D%3D\
                 &X-Amz-Signature=9f22f25a45b6fc9c77821824ce232c55b38e12c8eade0f11992bf5ddf290a902",
            ),
        ] {
            let credentials = Credentials::new("AKIDMADEUP", "made/up+secret", session, None, "test");
            let token =
                presign(credentials, "eu-west-1", UNIX_EPOCH + Duration::from_secs(1_767_225_600)).unwrap();
            let url = String::from_utf8(BASE64_URL_SAFE_NO_PAD.decode(token.value).unwrap()).unwrap();
            let (url, _) = url.split_once("&User-Agent=optail%2F").unwrap();
            let expected = format!("{common}&{rest}");
            assert_eq!(BTreeSet::from_iter(url.split('&')), BTreeSet::from_iter(expected.split('&')));
            assert_eq!(token.expires_at, 1_767_226_500_000);
        }
    }

    #[test]
    fn the_region_is_read_from_a_brokers_name() {
        for (brokers, region) in [
            ("b-1.shop.abc123.c2.kafka.eu-west-1.amazonaws.com:9098,b-2", Some("eu-west-1")),
            ("boot-abc123.c1.Kafka-Serverless.us-east-2.amazonaws.com:9098", Some("us-east-2")),
            ("b-1.shop.abc123.c2.kafka.cn-north-1.amazonaws.com.cn:9098", Some("cn-north-1")),
            ("shop-123.eu-west-1.elb.amazonaws.com:9098", None),
            ("kafka.example.org:9098", None),
        ] {
            assert_eq!(MskIam::new(brokers).region.as_deref(), region);
        }
    }
}
