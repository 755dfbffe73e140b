//! A proxy that demands MONGODB-AWS or MONGODB-OIDC, which the community's `mongod` lacks. It answers the SASL commands
//! itself, as MongoDB's specification of authentication lays them out, and passes on the commands of whoever has signed in.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use anyhow::Result;
use bson::spec::BinarySubtype;
use bson::{Binary, Document, doc};

const OP_MSG: i32 = 2013;
/// A message has a header of 16 bytes, flags of 4, and the kind of its first section.
const BODY_START: usize = 21;

pub struct SaslProxy {
    pub address: String,
    accepted: Arc<Mutex<String>>,
}

impl SaslProxy {
    /// `accepted` is the one token that is valid, or the start of the id of each AWS key that is.
    pub fn start(server: &str, accepted: &str) -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let proxy = Self {
            address: listener.local_addr()?.to_string(),
            accepted: Arc::new(accepted.to_owned().into()),
        };
        let (server, accepted) = (server.to_owned(), Arc::clone(&proxy.accepted));
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let (server, mut session) =
                    (server.clone(), Session { accepted: Arc::clone(&accepted), identity: None });
                std::thread::spawn(move || session.serve(&client, &server));
            }
        });
        Ok(proxy)
    }

    /// Connections that signed in with the token before must authenticate again, as when that token expires.
    pub fn accept_only(&self, token: &str) {
        token.clone_into(&mut self.accepted.lock().expect("no holder panics"));
    }
}

struct Session {
    accepted: Arc<Mutex<String>>,
    /// What was accepted when this connection signed in.
    identity: Option<String>,
}

impl Session {
    fn serve(&mut self, client: &TcpStream, server: &str) -> Result<()> {
        let server = TcpStream::connect(server)?;
        client.set_nodelay(true).and(server.set_nodelay(true))?;
        std::thread::scope(|scope| {
            scope.spawn(|| std::io::copy(&mut &server, &mut &*client).and(client.shutdown(Shutdown::Both)));
            while self.serve_request(client, &server).is_ok() {}
            Ok(server.shutdown(Shutdown::Both)?)
        })
    }

    fn serve_request(&mut self, mut client: &TcpStream, mut server: &TcpStream) -> Result<()> {
        let mut length = [0; 4];
        client.read_exact(&mut length)?;
        let mut request = length.to_vec();
        request.resize(u32::from_le_bytes(length) as usize, 0);
        client.read_exact(&mut request[4..])?;
        let Some(answer) = self.answer(&Document::from_reader(&request[BODY_START..])?)? else {
            return Ok(server.write_all(&request)?);
        };
        let body = answer.to_vec()?;
        let length = i32::try_from(BODY_START + body.len())?.to_le_bytes();
        let (reply_id, request_id, flags_and_kind) = ([0; 4], &request[4..8], [0; 5]);
        Ok(client.write_all(
            &[&length, &reply_id, request_id, &OP_MSG.to_le_bytes(), &flags_and_kind, &body].concat(),
        )?)
    }

    /// `None` for a command that goes to the server.
    fn answer(&mut self, command: &Document) -> Result<Option<Document>> {
        let accepted = self.accepted.lock().expect("no holder panics").clone();
        Ok(match command.keys().next().map_or("", String::as_str) {
            "hello" | "isMaster" | "ismaster" => None,
            "saslStart" | "saslContinue" => Some(self.sasl_step(command, accepted)?),
            _ if self.identity.is_none() => Some(error(13, "Unauthorized")),
            _ if self.identity != Some(accepted) => Some(error(391, "ReauthenticationRequired")),
            _ => None,
        })
    }

    fn sasl_step(&mut self, command: &Document, accepted: String) -> Result<Document> {
        let payload = Document::from_reader(&command.get_binary_generic("payload")?[..])?;
        let is_valid = match command.get_str("mechanism") {
            Ok("MONGODB-OIDC") => payload.get_str("jwt")? == accepted,
            Ok("MONGODB-AWS") => {
                let nonce = [&payload.get_binary_generic("r")?[..], &[7; 32]].concat();
                return Ok(step(false, doc! { "s": binary(nonce), "h": "sts.invalid" }.to_vec()?));
            }
            Ok(_) => false,
            // The second step of MONGODB-AWS. A real server has STS check the signature.
            Err(_) => {
                let authorization = payload.get_str("a")?;
                authorization.starts_with(&format!("AWS4-HMAC-SHA256 Credential={accepted}"))
                    && accepted.starts_with("ASIA") == payload.contains_key("t")
            }
        };
        if !is_valid || command.get_str("$db")? != "$external" {
            return Ok(error(18, "AuthenticationFailed"));
        }
        self.identity = Some(accepted);
        Ok(step(true, Vec::new()))
    }
}

fn step(done: bool, payload: Vec<u8>) -> Document {
    doc! { "ok": 1, "conversationId": 1, "done": done, "payload": binary(payload) }
}

fn binary(bytes: Vec<u8>) -> Binary {
    Binary { subtype: BinarySubtype::Generic, bytes }
}

fn error(code: i32, name: &str) -> Document {
    doc! { "ok": 0, "code": code, "codeName": name, "errmsg": name }
}
