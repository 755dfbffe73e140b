//! Asks a broker why it will not create a topic.
//!
//! The broker's answer has a message, such as the rule of its policy that the topic breaks. rdkafka passes on only the
//! error code, and librdkafka does not log the message. So the request is made again here, with `validate_only`, on a
//! connection of its own. Nothing depends on the outcome but the wording of an error.

use std::io::{Read, Write};
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD as BASE64;
use openssl::hash::{MessageDigest, hash};
use openssl::pkey::PKey;
use openssl::sign::Signer;
use openssl::ssl::{SslConnector, SslFiletype, SslMethod};
use openssl::x509::store::X509StoreBuilder;
use rdkafka::error::RDKafkaErrorCode as KafkaCode;

use super::spec::TopicSpec;
use crate::config::{KafkaSettings, OAuthBearer};
use crate::kafka::client::AdvertisedBroker;

const TIMEOUT: Duration = Duration::from_secs(3);
const MAX_RESPONSE_BYTES: u32 = 64 << 10;
/// Kafka stores no SCRAM credential with more iterations.
const MAX_SCRAM_ITERATIONS: usize = 16_384;

/// With any other `ssl.` option, this connection could trust a server that librdkafka would not, so none is made.
const KNOWN_TLS_OPTIONS: [&str; 4] = [
    "ssl.ca.location",
    "ssl.certificate.location",
    "ssl.key.location",
    "ssl.endpoint.identification.algorithm",
];

/// API keys, with versions that Kafka 2.4 to 4 all take.
const SASL_HANDSHAKE: (i16, i16) = (17, 1);
const CREATE_TOPICS: (i16, i16) = (19, 4);
const SASL_AUTHENTICATE: (i16, i16) = (36, 0);

/// `None` unless the broker rejects the topic with `code` again, and says why.
pub fn rejection_message(
    settings: &KafkaSettings,
    broker: &AdvertisedBroker,
    topic: &TopicSpec,
    code: KafkaCode,
) -> Option<String> {
    let mut request = Fields::default().int32(1).string(&topic.name).int32(topic.partitions);
    let (replicas, assignments) = (i16::try_from(topic.replicas).ok()?, 0);
    request = request.int16(replicas).int32(assignments).int32(i32::try_from(topic.config.len()).ok()?);
    request = topic.config.iter().fold(request, |request, (key, value)| request.string(key).string(value));
    request = request.int32(TIMEOUT.as_millis() as i32).boolean(true);

    let response = Connection::open(settings, broker)?.call(CREATE_TOPICS, &request)?;
    let (_throttle_time_and_count, mut rest) = response.split_at_checked(8)?;
    let (_name, answered, message) =
        (take_string(&mut rest)?, take_int16(&mut rest)?, take_string(&mut rest)?);
    let message = String::from_utf8_lossy(message).replace(char::is_control, " ");
    (i32::from(answered) == code as i32 && !message.is_empty()).then_some(message)
}

trait Stream: Read + Write {}

impl<T: Read + Write> Stream for T {}

struct Connection(Box<dyn Stream>);

impl Connection {
    fn open(settings: &KafkaSettings, broker: &AdvertisedBroker) -> Option<Self> {
        let option = |key: &str| settings.client_options.get(key).map(String::as_str);
        let protocol = option("security.protocol").unwrap_or_default().to_lowercase();
        let socket = broker.connect()?;
        socket.set_read_timeout(Some(TIMEOUT)).and(socket.set_write_timeout(Some(TIMEOUT))).ok()?;
        let mut connection = match protocol.ends_with("ssl") {
            true => Self(Box::new(tls_connector(settings)?.connect(&broker.host, socket).ok()?)),
            false => Self(Box::new(socket)),
        };
        if let Some(oauth) = &settings.oauth {
            connection.present_token(oauth)?;
        } else if protocol.starts_with("sasl") {
            let mechanism = option("sasl.mechanism")?;
            connection.authenticate_as(mechanism, option("sasl.username")?, &settings.password()?)?;
        }
        Some(connection)
    }

    fn authenticate_as(&mut self, mechanism: &str, user: &str, password: &str) -> Option<()> {
        self.call(SASL_HANDSHAKE, &Fields::default().string(mechanism))?;
        match mechanism {
            "PLAIN" => self.authenticate(&format!("\0{user}\0{password}")).map(drop),
            "SCRAM-SHA-256" => self.scram(MessageDigest::sha256(), user, password),
            "SCRAM-SHA-512" => self.scram(MessageDigest::sha512(), user, password),
            _ => None,
        }
    }

    /// The client's side of RFC 7628. A broker that rejects the token answers with a challenge.
    fn present_token(&mut self, oauth: &OAuthBearer) -> Option<()> {
        let (token, _) = oauth.token.current().ok()?;
        let extensions =
            String::from_iter(oauth.extensions.iter().map(|(name, value)| format!("{name}={value}\x01")));
        self.call(SASL_HANDSHAKE, &Fields::default().string("OAUTHBEARER"))?;
        let challenge =
            self.authenticate(&format!("n,,\x01auth=Bearer {}\x01{extensions}\x01", token.value))?;
        challenge.is_empty().then_some(())
    }

    /// The client's side of RFC 5802.
    fn scram(&mut self, digest: MessageDigest, user: &str, password: &str) -> Option<()> {
        let mut random = [0; 16];
        openssl::rand::rand_bytes(&mut random).ok()?;
        let first = format!("n={},r={}", user.replace('=', "=3D").replace(',', "=2C"), hex::encode(random));
        let challenge = self.authenticate(&format!("n,,{first}"))?;
        let attribute = |name| challenge.split(',').find_map(|attribute| attribute.strip_prefix(name));
        let (salt, nonce) = (BASE64.decode(attribute("s=")?).ok()?, attribute("r=")?);
        let iterations = attribute("i=")?.parse().ok().filter(|&it| it <= MAX_SCRAM_ITERATIONS)?;

        let hmac = |key: &[u8], text: &str| {
            Signer::new(digest, &*PKey::hmac(key).ok()?).ok()?.sign_oneshot_to_vec(text.as_bytes()).ok()
        };
        let mut salted = vec![0; digest.size()];
        openssl::pkcs5::pbkdf2_hmac(password.as_bytes(), &salt, iterations, digest, &mut salted).ok()?;
        let (key, last) = (hmac(&salted, "Client Key")?, format!("c=biws,r={nonce}"));
        let signature = hmac(&hash(digest, &key).ok()?, &format!("{first},{challenge},{last}"))?;
        let proof = Vec::from_iter(key.iter().zip(signature).map(|(key, signature)| key ^ signature));
        self.authenticate(&format!("{last},p={}", BASE64.encode(proof))).map(drop)
    }

    /// One step of a SASL mechanism. Returns the broker's challenge.
    fn authenticate(&mut self, message: &str) -> Option<String> {
        let response = self.call(SASL_AUTHENTICATE, &Fields::default().bytes(message.as_bytes()))?;
        let mut rest = &response[..];
        let (0, _no_message) = (take_int16(&mut rest)?, take_string(&mut rest)?) else { return None };
        let (_length, challenge) = rest.split_at_checked(4)?;
        String::from_utf8(challenge.to_vec()).ok()
    }

    /// Returns the response without its header.
    fn call(&mut self, (key, version): (i16, i16), body: &Fields) -> Option<Vec<u8>> {
        let correlation_id = 0;
        let header = Fields::default().int16(key).int16(version).int32(correlation_id).string("optail");
        self.0.write_all(&Fields::default().bytes(&[&header.0[..], &body.0].concat()).0).ok()?;
        let mut length = [0; 4];
        self.0.read_exact(&mut length).ok()?;
        let length =
            Some(u32::from_be_bytes(length)).filter(|length| (4..=MAX_RESPONSE_BYTES).contains(length))?;
        let mut response = vec![0; length as usize];
        self.0.read_exact(&mut response).ok()?;
        Some(response.split_off(4))
    }
}

/// The connector always verifies the broker's certificate and name.
fn tls_connector(settings: &KafkaSettings) -> Option<SslConnector> {
    let options = &settings.client_options;
    if options.keys().any(|key| key.starts_with("ssl.") && !KNOWN_TLS_OPTIONS.contains(&key.as_str())) {
        return None;
    }
    let mut connector = SslConnector::builder(SslMethod::tls_client()).ok()?;
    if let Some(authority) = options.get("ssl.ca.location") {
        // The given authority replaces the system's authorities.
        connector.set_cert_store(X509StoreBuilder::new().ok()?.build());
        connector.set_ca_file(authority).ok()?;
    }
    if let (Some(certificate), Some(key)) =
        (options.get("ssl.certificate.location"), options.get("ssl.key.location"))
    {
        connector.set_certificate_chain_file(certificate).ok()?;
        connector.set_private_key_file(key, SslFiletype::PEM).ok()?;
    }
    Some(connector.build())
}

/// Values in Kafka's encoding, one after another.
#[derive(Default)]
struct Fields(Vec<u8>);

impl Fields {
    fn boolean(self, value: bool) -> Self {
        self.raw(&[value.into()])
    }

    fn int16(self, value: i16) -> Self {
        self.raw(&value.to_be_bytes())
    }

    fn int32(self, value: i32) -> Self {
        self.raw(&value.to_be_bytes())
    }

    /// What is too long for a string is cut off, so that the fields behind it keep their places.
    fn string(self, text: &str) -> Self {
        let length = i16::try_from(text.len()).unwrap_or(i16::MAX);
        self.int16(length).raw(&text.as_bytes()[..length as usize])
    }

    fn bytes(self, bytes: &[u8]) -> Self {
        self.int32(bytes.len() as i32).raw(bytes)
    }

    fn raw(mut self, bytes: &[u8]) -> Self {
        self.0.extend(bytes);
        self
    }
}

fn take_int16(bytes: &mut &[u8]) -> Option<i16> {
    Some(i16::from_be_bytes(bytes.split_off(..2)?.try_into().ok()?))
}

/// A null string is empty.
fn take_string<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = usize::try_from(take_int16(bytes)?).unwrap_or(0);
    bytes.split_off(..length)
}
