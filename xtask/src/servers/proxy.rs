//! A TCP proxy on loopback, for the faults of a network. It reads whole messages of MongoDB or Kafka, so that a rule
//! can pick one request or reply. It cannot read TLS.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::Port;

const LARGEST_REPLY_BYTES: usize = 17 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Protocol {
    MongoDb,
    Kafka,
}

/// A request or a reply, on its way through the proxy.
pub struct Message<'a> {
    /// Connections are numbered in the order of their arrival.
    pub connection: usize,
    pub is_request: bool,
    /// With the length at its front.
    pub bytes: &'a [u8],
    /// The connection's first request. It holds MongoDB's application name, or Kafka's client id.
    pub handshake: &'a [u8],
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Pass,
    /// Later messages stay behind this one, but their delays overlap, as with network latency.
    Delay(Duration),
    /// Loses this message alone.
    Drop,
    /// Sets one byte of the message, as a faulty network or another make of server would.
    Patch {
        at: usize,
        byte: u8,
    },
    /// Closes the connection after this many bytes of the message.
    CutAfter(usize),
    /// The connection stays open, and carries nothing from now on, not even the other side's close.
    BlackHole,
}

type Rule = Box<dyn FnMut(&Message<'_>) -> Action + Send>;

pub struct Proxy {
    port: Port,
    shared: Arc<Shared>,
}

struct Shared {
    protocol: Protocol,
    server: Mutex<String>,
    rule: Mutex<Rule>,
    connections: Mutex<Vec<Weak<Connection>>>,
    is_stopped: AtomicBool,
}

struct Connection {
    number: usize,
    client: TcpStream,
    server: TcpStream,
    handshake: std::sync::OnceLock<Vec<u8>>,
    is_black_holed: AtomicBool,
}

impl Proxy {
    /// The caller reserves `port`, as a server must often be told its proxy's address before it starts.
    pub fn start(port: Port, server: &str, protocol: Protocol) -> Result<Self> {
        let listener = TcpListener::bind(port.address())?;
        let shared = Arc::new(Shared {
            protocol,
            server: Mutex::new(server.to_owned()),
            rule: Mutex::new(Box::new(|_| Action::Pass)),
            connections: Mutex::default(),
            is_stopped: AtomicBool::new(false),
        });
        let accepting = Arc::clone(&shared);
        thread::spawn(move || accepting.accept(&listener));
        Ok(Self { port, shared })
    }

    pub fn address(&self) -> String {
        self.port.address()
    }

    /// Decides on each message from now on, in place of the rule before.
    pub fn set_rule(&self, rule: impl FnMut(&Message<'_>) -> Action + Send + 'static) {
        *lock(&self.shared.rule) = Box::new(rule);
    }

    /// A connection that is black-holed stays so.
    pub fn pass_all(&self) {
        self.set_rule(|_| Action::Pass);
    }

    /// As if this server had taken over the address.
    pub fn redirect(&self, server: &str) {
        *lock(&self.shared.server) = server.to_owned();
        self.cut_all();
    }

    pub fn cut_all(&self) {
        lock(&self.shared.connections).drain(..).filter_map(|it| it.upgrade()).for_each(|it| it.close());
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.shared.is_stopped.store(true, Ordering::SeqCst);
        // Only a connection wakes the thread that accepts them.
        drop(TcpStream::connect(self.address()));
        self.cut_all();
    }
}

impl Shared {
    fn accept(self: &Arc<Self>, listener: &TcpListener) {
        for (number, client) in listener.incoming().flatten().enumerate() {
            if self.is_stopped.load(Ordering::SeqCst) {
                return;
            }
            let server = lock(&self.server).clone();
            // While the server is down, the client's connection is closed at once.
            let Ok(connection) = Connection::open(number, client, &server).map(Arc::new) else { continue };
            let mut connections = lock(&self.connections);
            connections.retain(|it| it.strong_count() > 0);
            connections.push(Arc::downgrade(&connection));
            for is_request in [true, false] {
                let (shared, connection) = (Arc::clone(self), Arc::clone(&connection));
                thread::spawn(move || shared.forward(&connection, is_request));
            }
        }
    }

    /// One direction of a connection. A second thread writes, so that a delay does not hold up the reading.
    fn forward(&self, connection: &Connection, is_request: bool) {
        let (from, mut to) = match is_request {
            true => (&connection.client, &connection.server),
            false => (&connection.server, &connection.client),
        };
        let (sender, receiver) = mpsc::sync_channel::<(Instant, Vec<u8>)>(64);
        thread::scope(|scope| {
            scope.spawn(move || {
                receiver.into_iter().try_for_each(|(due, bytes)| {
                    thread::sleep(due.saturating_duration_since(Instant::now()));
                    to.write_all(&bytes)
                })
            });
            while let Ok(mut bytes) = self.protocol.read_message(from) {
                if connection.is_black_holed.load(Ordering::SeqCst) {
                    continue;
                }
                let handshake = connection.handshake.get_or_init(|| bytes.clone());
                let message = Message { connection: connection.number, is_request, bytes: &bytes, handshake };
                let action = lock(&self.rule)(&message);
                let mut due = Instant::now();
                match action {
                    Action::Pass => {}
                    Action::Delay(delay) => due += delay,
                    Action::CutAfter(length) => bytes.truncate(length),
                    Action::Patch { at, byte } => bytes[at] = byte,
                    Action::Drop => continue,
                    Action::BlackHole => {
                        connection.is_black_holed.store(true, Ordering::SeqCst);
                        continue;
                    }
                }
                if sender.send((due, bytes)).is_err() || matches!(action, Action::CutAfter(_)) {
                    break;
                }
            }
            drop(sender);
        });
        if !connection.is_black_holed.load(Ordering::SeqCst) {
            connection.close();
        }
    }
}

impl Connection {
    fn open(number: usize, client: TcpStream, server: &str) -> io::Result<Self> {
        let server = TcpStream::connect(server)?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        Ok(Self { number, client, server, handshake: Default::default(), is_black_holed: false.into() })
    }

    fn close(&self) {
        // Either side may be closed already.
        drop(self.client.shutdown(Shutdown::Both));
        drop(self.server.shutdown(Shutdown::Both));
    }
}

impl Protocol {
    fn read_message(self, mut from: &TcpStream) -> io::Result<Vec<u8>> {
        let mut prefix = [0; 4];
        from.read_exact(&mut prefix)?;
        let rest = match self {
            Self::MongoDb => u32::from_le_bytes(prefix).saturating_sub(4),
            Self::Kafka => u32::from_be_bytes(prefix),
        };
        // A client that speaks another protocol seems to announce a huge message.
        let mut bytes = Vec::with_capacity(prefix.len() + (rest as usize).min(LARGEST_REPLY_BYTES));
        bytes.extend(prefix);
        match from.take(rest.into()).read_to_end(&mut bytes)? {
            read if read == rest as usize => Ok(bytes),
            _ => Err(io::ErrorKind::UnexpectedEof.into()),
        }
    }
}

impl Message<'_> {
    pub fn contains(&self, text: &str) -> bool {
        contains(self.bytes, text)
    }

    /// Whether the client gave this name in its handshake.
    pub fn is_of_client(&self, name: &str) -> bool {
        contains(self.handshake, name)
    }

    /// The number by which Kafka's protocol names the kind of a request.
    pub fn kafka_api_key(&self) -> Option<i16> {
        let key = self.bytes.get(4..6).filter(|_| self.is_request)?;
        Some(i16::from_be_bytes([key[0], key[1]]))
    }
}

fn contains(bytes: &[u8], text: &str) -> bool {
    bytes.windows(text.len()).any(|window| window == text.as_bytes())
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
