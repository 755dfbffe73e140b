//! A broker like those of managed services: it has rules for new topics, a low limit on requests, and a listener with
//! SASL behind a proxy.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, LazyLock, Mutex};

use anyhow::Result;
use xtask::servers::proxy::{Action, Message, Protocol, Proxy};
use xtask::servers::{Broker, BrokerPlan, Port};

use crate::fixtures::Stream;

pub const REQUEST_LIMIT: usize = 4_000_000;
pub const PASSWORD: &str = "sesame";

/// API keys.
pub const PRODUCE: Option<i16> = Some(0);
pub const METADATA: Option<i16> = Some(3);
pub const SASL_HANDSHAKE: Option<i16> = Some(17);
pub const DESCRIBE_CONFIGS: Option<i16> = Some(32);

pub static MANAGED: LazyLock<Managed> =
    LazyLock::new(|| Managed::start().expect("the managed broker starts"));

type Rule = Box<dyn FnMut(&Message<'_>) -> Action + Send>;

pub struct Managed {
    pub broker: Broker,
    proxy: Proxy,
    traffic: Arc<Mutex<HashMap<String, Traffic>>>,
}

/// One stream's connections and rule, so that tests can share the proxy. A connection belongs to the stream whose name
/// has appeared in one of its requests.
struct Traffic {
    connections: HashSet<usize>,
    rule: Rule,
}

impl Managed {
    fn start() -> Result<Self> {
        let port = Port::reserve()?;
        let properties = format!(
            "create.topic.policy.class.name=TopicRules\nsocket.request.max.bytes={REQUEST_LIMIT}\n\
             sasl.enabled.mechanisms=SCRAM-SHA-256\nlistener.name.proxied.scram-sha-256.sasl.jaas.config=\
             org.apache.kafka.common.security.scram.ScramLoginModule required;\n"
        );
        let scram_user = |name| format!("--add-scram=SCRAM-SHA-256=[name={name},password={PASSWORD}]");
        let plan = BrokerPlan {
            listeners: vec![("PROXIED", "SASL_PLAINTEXT")],
            misadvertised: Some(("PROXIED", port.address())),
            properties,
            format_options: vec![scram_user("optail"), scram_user("lone"), scram_user("pooled")],
            plugin: Some(("TopicRules", include_str!("TopicRules.java"))),
            ..BrokerPlan::default()
        };
        let broker = plan.start()?;
        let proxy = Proxy::start(port, &broker.address_of("PROXIED")?, Protocol::Kafka)?;
        let traffic = Arc::<Mutex<HashMap<String, Traffic>>>::default();
        let streams = Arc::clone(&traffic);
        proxy.set_rule(move |message| {
            let mut streams = streams.lock().unwrap();
            let is_known = streams.values().any(|it| it.connections.contains(&message.connection));
            let own = streams.iter_mut().find(|(name, traffic)| match is_known {
                true => traffic.connections.contains(&message.connection),
                false => message.is_request && message.contains(name),
            });
            let Some((_, traffic)) = own else { return Action::Pass };
            traffic.connections.insert(message.connection);
            (traffic.rule)(message)
        });
        Ok(Self { broker, proxy, traffic })
    }

    /// A stream that goes through the proxy, with its password in the file `password`.
    pub fn stream_as(&self, user: &str) -> Result<Stream> {
        let mut stream =
            Stream::new()?.with(&["--kafka", &self.proxy.address(), "--kafka-password-file", "password"]);
        std::fs::write(stream.optail.home().join("password"), PASSWORD)?;
        let (user, client) = (format!("sasl.username={user}"), format!("client.id={}", stream.name));
        for option in ["security.protocol=SASL_PLAINTEXT", "sasl.mechanism=SCRAM-SHA-256", &user, &client] {
            stream = stream.with(&["--kafka-option", option]);
        }
        let traffic = Traffic { connections: HashSet::new(), rule: Box::new(|_| Action::Pass) };
        self.traffic.lock().unwrap().insert(stream.name.clone(), traffic);
        Ok(stream)
    }

    pub fn stream(&self) -> Result<Stream> {
        self.stream_as("optail")
    }

    pub fn set_rule(&self, stream: &Stream, rule: impl FnMut(&Message<'_>) -> Action + Send + 'static) {
        self.traffic.lock().unwrap().get_mut(&stream.name).expect("it is proxied").rule = Box::new(rule);
    }

    /// Closes each of the stream's connections at a message that this holds for.
    pub fn cut_at(&self, stream: &Stream, mut holds: impl FnMut(&Message<'_>) -> bool + Send + 'static) {
        self.set_rule(stream, move |message| if holds(message) { Action::CutAfter(0) } else { Action::Pass });
    }

    /// Also closes the stream's open connections, which would otherwise stay authenticated.
    pub fn change_password(&self, stream: &Stream, user: &str, password: &str) -> Result<()> {
        self.broker.set_scram_password(user, password)?;
        let signed_in = self.traffic.lock().unwrap()[&stream.name].connections.clone();
        self.cut_at(stream, move |message| signed_in.contains(&message.connection));
        Ok(())
    }

    pub fn pass_all(&self, stream: &Stream) {
        self.set_rule(stream, |_| Action::Pass);
    }
}
