//! Fetches server programs into a cache outside the checkout.

use std::collections::BTreeMap;
use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result};

use crate::process::run_tool;

pub const MONGODB_VERSIONS: [&str; 5] = ["5.0.3", "6.0.16", "7.0.34", "8.0.23", "8.3.7"];
const DEFAULT_MONGODB: &str = "8.0.23";
/// Later ones can lose a transaction's commit marker when they are killed; see docs/guarantees.md.
const KAFKA_VERSION: &str = "4.2.2";
/// The last release that Maven Central has as a whole application.
const APICURIO_VERSION: &str = "2.3.1.Final";
const POSTGRESQL_VERSION: &str = "18";
const DUCKDB_VERSION: &str = "1.5";
const OLDEST_JAVA: u32 = 17;

/// The version of a server whose test names none. `XTASK_MONGODB` chooses another, by its first digits.
pub fn default_mongodb() -> &'static str {
    let chosen = env::var("XTASK_MONGODB").unwrap_or_else(|_| DEFAULT_MONGODB.to_owned());
    let version = MONGODB_VERSIONS.into_iter().find(|version| version.starts_with(&chosen));
    version.unwrap_or_else(|| panic!("XTASK_MONGODB must be one of {MONGODB_VERSIONS:?}"))
}

/// The servers of the quick tests.
pub fn install_all() -> Result<()> {
    for version in MONGODB_VERSIONS {
        mongod(version)?;
    }
    kafka_libs()?;
    apicurio_jar()?;
    postgresql_programs()?;
    duckdb()?;
    jdk_tool("java").map(drop)
}

pub(super) fn cache_dir() -> Result<PathBuf> {
    if let Some(dir) = env::var_os("XTASK_CACHE") {
        return Ok(dir.into());
    }
    Ok(env::home_dir().context("there is no home directory; set XTASK_CACHE")?.join(".cache/optail"))
}

pub(super) fn mongod(version: &str) -> Result<PathBuf> {
    let series: Vec<_> = version.split('.').take(2).collect();
    let variable = format!("XTASK_MONGOD_{}", series.join("_"));
    if let Some(program) = env::var_os(&variable) {
        return Ok(program.into());
    }
    let prefix =
        from_conda_forge(&cache_dir()?, &format!("mongodb-{version}"), &[&format!("mongodb={version}")])
            .with_context(|| {
                format!("cannot install MongoDB {version}; or set {variable} to a mongod of yours")
            })?;
    Ok(prefix.join("bin/mongod"))
}

/// The directory of its programs. PostgreSQL will not run as root, and no other user can read root's home.
pub(super) fn postgresql_programs() -> Result<PathBuf> {
    let cache =
        if nix::unistd::geteuid().is_root() { PathBuf::from("/var/cache/optail") } else { cache_dir()? };
    let (name, package) =
        (format!("postgresql-{POSTGRESQL_VERSION}"), format!("postgresql={POSTGRESQL_VERSION}"));
    Ok(from_conda_forge(&cache, &name, &[&package]).context("cannot install PostgreSQL")?.join("bin"))
}

pub fn duckdb() -> Result<PathBuf> {
    let (name, package) = (format!("duckdb-{DUCKDB_VERSION}"), format!("duckdb-cli={DUCKDB_VERSION}"));
    Ok(from_conda_forge(&cache_dir()?, &name, &[&package])
        .context("cannot install DuckDB")?
        .join("bin/duckdb"))
}

pub(super) fn apicurio_jar() -> Result<PathBuf> {
    let application = format!("apicurio-registry-app-{APICURIO_VERSION}");
    let home = cached(&cache_dir()?, &application, |home| {
        fs::create_dir_all(home)?;
        let (mut maven, archive) = (maven()?, format!("{application}-all.tar.gz"));
        maven.current_dir(home).args(["--batch-mode", "--quiet", "dependency:copy", "-DoutputDirectory=."]);
        run_tool(
            maven.arg(format!("-Dartifact=io.apicurio:apicurio-registry-app:{APICURIO_VERSION}:tar.gz:all")),
        )?;
        run_tool(Command::new("tar").current_dir(home).args(["-xzf", &archive]))?;
        Ok(fs::remove_file(home.join(archive))?)
    });
    Ok(home.context("cannot install Apicurio Registry")?.join(format!("{application}-runner.jar")))
}

/// A jar on Maven Central.
pub(crate) struct Artifact {
    group: &'static str,
    name: &'static str,
    version: &'static str,
    with_dependencies: bool,
}

impl Artifact {
    pub(crate) const fn new(group: &'static str, name: &'static str, version: &'static str) -> Self {
        Self { group, name, version, with_dependencies: true }
    }

    fn xml(&self) -> String {
        let Self { group, name, version, with_dependencies } = self;
        let exclusion = "<exclusion><groupId>*</groupId><artifactId>*</artifactId></exclusion>";
        format!(
            "<dependency><groupId>{group}</groupId><artifactId>{name}</artifactId><version>{version}</version>\
             <exclusions>{}</exclusions></dependency>",
            if *with_dependencies { "" } else { exclusion }
        )
    }
}

/// The directory of the broker's jars.
pub(super) fn kafka_libs() -> Result<PathBuf> {
    if let Some(libs) = env::var_os("XTASK_KAFKA_LIBS") {
        return Ok(libs.into());
    }
    let broker = Artifact::new("org.apache.kafka", "kafka_2.13", KAFKA_VERSION);
    // For AclCommand, which needs nothing that the broker does not bring.
    let tools = Artifact { name: "kafka-tools", with_dependencies: false, ..broker };
    from_maven(&format!("kafka-{KAFKA_VERSION}"), &[broker, tools])
        .context("cannot install Kafka; or set XTASK_KAFKA_LIBS to the libs directory of yours")
}

/// A directory with these jars, those that they need, and a logger.
pub(crate) fn from_maven(name: &str, artifacts: &[Artifact]) -> Result<PathBuf> {
    let logger = Artifact::new("org.slf4j", "slf4j-simple", "1.7.36");
    let dependencies: String = [&logger].into_iter().chain(artifacts).map(Artifact::xml).collect();
    let project = format!(
        "<project><modelVersion>4.0.0</modelVersion><groupId>optail</groupId><artifactId>jars</artifactId>\
         <version>0</version><dependencies>{dependencies}</dependencies></project>"
    );
    let home = cached(&cache_dir()?, name, |home| {
        fs::create_dir_all(home)?;
        fs::write(home.join("pom.xml"), project)?;
        let mut maven = maven()?;
        maven.current_dir(home).args(["--batch-mode", "--quiet", "dependency:copy-dependencies"]);
        run_tool(maven.args(["-DincludeScope=runtime", "-DoutputDirectory=libs"])).map(drop)
    });
    Ok(home?.join("libs"))
}

#[derive(Clone, Copy, Default)]
pub enum Jvm {
    /// Starts sooner, at some cost in throughput.
    #[default]
    QuickStart,
    /// For the benchmark.
    FullSpeed,
}

impl Jvm {
    pub(crate) fn command(self, class_path: &str, main_class: &str) -> Result<Command> {
        let mut java = Command::new(jdk_tool("java")?);
        java.args(match self {
            Self::QuickStart => ["-Xmx1g", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"].as_slice(),
            Self::FullSpeed => &["-Xmx3g", "-XX:+UseParallelGC"],
        });
        java.args(["-XX:-UsePerfData", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"]);
        java.args(["-cp", class_path, main_class]);
        Ok(java)
    }
}

pub(crate) fn jdk_tool(name: &'static str) -> Result<PathBuf> {
    // Asking a tool for its version starts a JVM, so each is asked once.
    static FOUND: Mutex<BTreeMap<&str, PathBuf>> = Mutex::new(BTreeMap::new());
    let mut found = FOUND.lock().unwrap_or_else(PoisonError::into_inner);
    if !found.contains_key(name) {
        let tool = match which::which(name) {
            Ok(tool) if java_release(&tool) >= Some(OLDEST_JAVA) => tool,
            _ => java_and_maven()?.join("bin").join(name),
        };
        found.insert(name, tool);
    }
    Ok(found[name].clone())
}

/// Reads 17 from `openjdk 17.0.9 2023-10-17` or `javac 17.0.9`.
fn java_release(tool: &Path) -> Option<u32> {
    let banner = run_tool(Command::new(tool).arg("--version")).ok()?;
    banner.split_whitespace().nth(1)?.split('.').next()?.parse().ok()
}

fn maven() -> Result<Command> {
    if let Ok(program) = which::which("mvn") {
        return Ok(Command::new(program));
    }
    let prefix = java_and_maven()?;
    let mut maven = Command::new(prefix.join("bin/mvn"));
    maven.env("JAVA_HOME", prefix.join("lib/jvm"));
    Ok(maven)
}

fn java_and_maven() -> Result<PathBuf> {
    from_conda_forge(&cache_dir()?, "java", &["openjdk=21", "maven"]).with_context(|| {
        format!("cannot install Java; or put java ({OLDEST_JAVA} or later) and mvn on the PATH")
    })
}

fn from_conda_forge(cache: &Path, name: &str, packages: &[&str]) -> Result<PathBuf> {
    cached(cache, name, |prefix| {
        let manager = ["micromamba", "mamba", "conda"]
            .into_iter()
            .find_map(|manager| which::which(manager).ok())
            .context("install micromamba, mamba or conda, and put it on the PATH")?;
        let mut create = Command::new(manager);
        create.args(["create", "--quiet", "--yes", "--override-channels", "--channel", "conda-forge"]);
        run_tool(create.arg("--prefix").arg(prefix).args(packages)).map(drop)
    })
}

/// Fills a directory of the cache once, even if several processes ask at once or an earlier try was cut off.
fn cached(cache: &Path, name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    fs::create_dir_all(cache)?;
    let lock = File::create(cache.join(format!("{name}.lock")))?;
    lock.lock()?;

    let directory = cache.join(name);
    let marker = directory.join(".complete");
    if !marker.exists() {
        eprintln!("installing {name} into {}", cache.display());
        if directory.exists() {
            fs::remove_dir_all(&directory)?;
        }
        fill(&directory)?;
        File::create(marker)?;
    }
    Ok(directory)
}
