//! One Apache Kafka broker in KRaft mode.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use nix::sys::signal::Signal;
use rdkafka::ClientConfig;
use rdkafka::admin::{
    AdminClient, AdminOptions, AlterConfig, NewPartitions, NewTopic, ResourceSpecifier, TopicReplication,
};
use rdkafka::client::DefaultClientContext;
use tempfile::TempDir;

use super::install::{self, Jvm};
use super::{Port, wait_until_listening};
use crate::process::{Process, run_tool, scratch_dir};
use crate::{Wait, wait_for, wait_until};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);
const PROPERTIES: &str = "\
process.roles=broker,controller
node.id=1
controller.listener.names=CONTROLLER
inter.broker.listener.name=PLAINTEXT
auto.create.topics.enable=false
offsets.topic.replication.factor=1
offsets.topic.num.partitions=1
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
transaction.state.log.num.partitions=1
group.initial.rebalance.delay.ms=0
group.min.session.timeout.ms=1000
log.cleaner.dedupe.buffer.size=16777216
";

#[derive(Default)]
pub struct BrokerPlan {
    /// Names and security protocols of listeners beside the plain one.
    pub listeners: Vec<(&'static str, &'static str)>,
    /// A listener, and the wrong address that it advertises.
    pub misadvertised: Option<(&'static str, String)>,
    pub properties: String,
    /// For `kafka-storage format`.
    pub format_options: Vec<String>,
    /// The name and the Java source of a class that `properties` refers to.
    pub plugin: Option<(&'static str, &'static str)>,
    pub jvm: Jvm,
}

impl BrokerPlan {
    /// It frees a deleted topic's disk at once.
    pub fn for_benchmark() -> Self {
        let properties = "log.segment.delete.delay.ms=0\n".to_owned();
        Self { jvm: Jvm::FullSpeed, properties, ..Self::default() }
    }

    pub fn start(self) -> Result<Broker> {
        let all = [("PLAINTEXT", "PLAINTEXT"), ("CONTROLLER", "PLAINTEXT")].into_iter().chain(self.listeners);
        let listeners = all.map(|(name, protocol)| Ok(Listener { name, protocol, port: Port::reserve()? }));
        let mut broker = Broker {
            process: None,
            metadata_client: None,
            listeners: listeners.collect::<Result<_>>()?,
            jvm: self.jvm,
            dir: scratch_dir()?,
        };
        fs::write(broker.properties_path(), broker.properties(self.misadvertised) + &self.properties)?;
        if let Some((class, source)) = self.plugin {
            broker.compile(class, source)?;
        }

        let mut format = broker.java("kafka.tools.StorageTool")?;
        format
            .args(["format", "--cluster-id", "b3B0YWlsLXRlc3Qta2Fma2", "--config"])
            .arg(broker.properties_path());
        run_tool(format.args(self.format_options))?;
        broker.revive()?;
        Ok(broker)
    }
}

struct Listener {
    name: &'static str,
    protocol: &'static str,
    port: Port,
}

pub struct Broker {
    process: Option<Process>,
    /// Tests poll the list of topics, and a new client for each poll would cost several threads and a handshake.
    metadata_client: Option<AdminClient<DefaultClientContext>>,
    listeners: Vec<Listener>,
    jvm: Jvm,
    dir: TempDir,
}

impl Broker {
    pub fn start() -> Result<Self> {
        BrokerPlan::default().start()
    }

    /// Starts it again on its data, after [`kill`](Self::kill) or [`shut_down`](Self::shut_down).
    pub fn revive(&mut self) -> Result<()> {
        let log_path = self.dir.path().join("kafka.log");
        let log = File::options().create(true).append(true).open(&log_path)?;
        let mut command = self.java("kafka.Kafka")?;
        command.arg(self.properties_path()).stdout(log.try_clone()?).stderr(log);
        let process = self.process.insert(Process::spawn(&mut command)?);
        wait_until_listening(process, &self.listeners[0].port, &log_path)?;
        self.metadata_client = Some(self.admin()?);
        self.topics().map(drop)
    }

    pub fn kill(&mut self) {
        self.process = None;
    }

    pub fn shut_down(&mut self) -> Result<()> {
        self.signal(Signal::SIGTERM)?;
        self.process.take().context("it is not running")?.wait().map(drop)
    }

    pub fn freeze(&mut self) -> Result<()> {
        self.signal(Signal::SIGSTOP)
    }

    pub fn thaw(&mut self) -> Result<()> {
        self.signal(Signal::SIGCONT)
    }

    fn signal(&mut self, signal: Signal) -> Result<()> {
        self.process.as_mut().context("it is not running")?.signal(signal)
    }

    /// The plain listener.
    pub fn address(&self) -> String {
        self.listeners[0].port.address()
    }

    pub fn address_of(&self, listener: &str) -> Result<String> {
        Ok(self.listeners.iter().find(|it| it.name == listener).context("no such listener")?.port.address())
    }

    pub fn client_config(&self) -> ClientConfig {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", self.address()).set("reconnect.backoff.max.ms", "200");
        config
    }

    /// Names and partition counts.
    pub fn topics(&self) -> Result<Vec<(String, usize)>> {
        let admin = self.metadata_client.as_ref().context("the broker has not started")?;
        let metadata = wait_for("the broker to answer", || {
            let metadata = admin.inner().fetch_metadata(None, REQUEST_TIMEOUT).ok();
            Ok(metadata.filter(|metadata| !metadata.brokers().is_empty()))
        })?;
        Ok(metadata
            .topics()
            .iter()
            .map(|topic| (topic.name().to_owned(), topic.partitions().len()))
            .collect())
    }

    pub fn create_topic(&self, name: &str, partitions: i32) -> Result<()> {
        let topic = NewTopic::new(name, partitions, TopicReplication::Fixed(1));
        for result in self.admin()?.create_topics([&topic], &AdminOptions::new()).wait()? {
            result.map_err(|(topic, code)| anyhow!("cannot create {topic}: {code}"))?;
        }
        wait_until("the new topic", || Ok(self.topics()?.iter().any(|(topic, _)| topic == name)))
    }

    pub fn delete_topic(&self, name: &str) -> Result<()> {
        for result in self.admin()?.delete_topics(&[name], &AdminOptions::new()).wait()? {
            result.map_err(|(topic, code)| anyhow!("cannot delete {topic}: {code}"))?;
        }
        Ok(())
    }

    /// The size of the topic's log on disk, which is after compression.
    pub fn stored_bytes(&self, topic: &str) -> Result<u64> {
        let mut bytes = 0;
        for partition in fs::read_dir(self.dir.path().join("data"))? {
            let partition = partition?;
            if partition.file_name().to_string_lossy().rsplit_once('-').is_some_and(|it| it.0 == topic) {
                for file in fs::read_dir(partition.path())? {
                    let file = file?;
                    if file.path().extension().is_some_and(|it| it == "log") {
                        bytes += file.metadata()?.len();
                    }
                }
            }
        }
        Ok(bytes)
    }

    pub fn grow_topic(&self, name: &str, partitions: usize) -> Result<()> {
        let growth = NewPartitions::new(name, partitions);
        for result in self.admin()?.create_partitions([&growth], &AdminOptions::new()).wait()? {
            result.map_err(|(topic, code)| anyhow!("cannot grow {topic}: {code}"))?;
        }
        Ok(())
    }

    pub fn topic_option(&self, topic: &str, key: &str) -> Result<Option<String>> {
        let resource = ResourceSpecifier::Topic(topic);
        let mut described = self.admin()?.describe_configs([&resource], &AdminOptions::new()).wait()?;
        Ok(described.remove(0)?.get(key).and_then(|entry| entry.value.clone()))
    }

    /// Also resets the topic's other options.
    pub fn set_topic_option(&self, topic: &str, key: &str, value: &str) -> Result<()> {
        let change = AlterConfig::new(ResourceSpecifier::Topic(topic)).set(key, value);
        self.admin()?.alter_configs([&change], &AdminOptions::new()).wait()?;
        wait_until("the new option", || Ok(self.topic_option(topic, key)?.as_deref() == Some(value)))
    }

    /// Runs `kafka-acls` with these arguments.
    pub fn acls<'a>(&self, arguments: impl IntoIterator<Item = &'a str>) -> Result<()> {
        let mut command = self.java("org.apache.kafka.tools.AclCommand")?;
        run_tool(command.args(["--bootstrap-server", &self.address()]).args(arguments)).map(drop)
    }

    pub fn set_scram_password(&self, user: &str, password: &str) -> Result<()> {
        let mut command = self.java("kafka.admin.ConfigCommand")?;
        command.args(["--bootstrap-server", &self.address(), "--alter", "--entity-type", "users"]);
        let credential = format!("SCRAM-SHA-256=[password={password}]");
        run_tool(command.args(["--entity-name", user, "--add-config", &credential])).map(drop)
    }

    pub fn admin(&self) -> Result<AdminClient<DefaultClientContext>> {
        Ok(self.client_config().create()?)
    }

    fn java(&self, main_class: &str) -> Result<Command> {
        self.jvm.command(&self.class_path()?, main_class)
    }

    fn compile(&self, class: &str, source: &str) -> Result<()> {
        let file = self.dir.path().join(class).with_extension("java");
        fs::write(&file, source)?;
        let mut javac = Command::new(install::jdk_tool("javac")?);
        run_tool(javac.args(["-proc:none", "-cp", &self.class_path()?]).arg(file)).map(drop)
    }

    fn class_path(&self) -> Result<String> {
        Ok(format!("{}/*:{}", install::kafka_libs()?.display(), self.dir.path().display()))
    }

    fn properties_path(&self) -> PathBuf {
        self.dir.path().join("server.properties")
    }

    fn properties(&self, misadvertised: Option<(&str, String)>) -> String {
        let list =
            |item: fn(&Listener) -> String| self.listeners.iter().map(item).collect::<Vec<_>>().join(",");
        let addresses = list(|listener| format!("{}://{}", listener.name, listener.port.address()));
        let advertised =
            match misadvertised.and_then(|(name, wrong)| self.address_of(name).ok().zip(Some(wrong))) {
                Some((right, wrong)) => addresses.replace(&right, &wrong),
                None => addresses.clone(),
            };
        let protocols = list(|listener| format!("{}:{}", listener.name, listener.protocol));
        let controller = self.listeners[1].port.address();
        let data = self.dir.path().join("data");
        format!(
            "{PROPERTIES}listeners={addresses}\nadvertised.listeners={advertised}\n\
             listener.security.protocol.map={protocols}\ncontroller.quorum.voters=1@{controller}\nlog.dirs={}\n",
            data.display()
        )
    }
}
