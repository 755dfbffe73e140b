//! An HTTP server on loopback, with or without TLS, whose answers a test gives.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use anyhow::{Context, Result};
use openssl::ssl::{SslAcceptor, SslFiletype, SslMethod};

use crate::certificates;

pub struct Request {
    /// The method, the path and the query.
    pub target: String,
    headers: HashMap<String, String>,
    pub body: String,
}

impl Request {
    pub fn header(&self, lower_case_name: &str) -> &str {
        self.headers.get(lower_case_name).map_or("", String::as_str)
    }
}

pub struct HttpServer {
    pub address: String,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    is_down: AtomicBool,
    issued: AtomicUsize,
}

impl HttpServer {
    /// `answer` gives the status and the body.
    pub fn start(
        uses_tls: bool,
        answer: impl Fn(&Request) -> (u16, String) + Send + 'static,
    ) -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let server = Self { address: listener.local_addr()?.to_string(), shared: Arc::default() };
        let (tls, shared) = (uses_tls.then(tls_acceptor).transpose()?, Arc::clone(&server.shared));
        std::thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                // A client may reject the certificate, or be killed.
                drop(match &tls {
                    Some(tls) => {
                        tls.accept(socket).map_err(Into::into).and_then(|it| shared.serve(it, &answer))
                    }
                    None => shared.serve(socket, &answer),
                });
            }
        });
        Ok(server)
    }

    /// While it is down, it answers as a gateway before it would.
    pub fn set_down(&self, is_down: bool) {
        self.shared.is_down.store(is_down, Ordering::SeqCst);
    }

    /// How many requests have succeeded.
    pub fn issued(&self) -> usize {
        self.shared.issued.load(Ordering::SeqCst)
    }
}

impl Shared {
    fn serve(&self, stream: impl Read + Write, answer: &impl Fn(&Request) -> (u16, String)) -> Result<()> {
        let mut stream = BufReader::new(stream);
        let mut lines = stream.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty());
        let target = lines.next().context("no request")?.trim_end_matches(" HTTP/1.1").to_owned();
        let header =
            |line: String| line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.to_owned()));
        let mut request =
            Request { target, headers: lines.filter_map(header).collect(), body: String::new() };
        let length = request.header("content-length").parse().unwrap_or(0);
        stream.by_ref().take(length).read_to_string(&mut request.body)?;

        let is_down = self.is_down.load(Ordering::SeqCst);
        let (status, body) = if is_down { (503, "Unavailable".to_owned()) } else { answer(&request) };
        self.issued.fetch_add(usize::from(status == 200), Ordering::SeqCst);
        let head = format!("HTTP/1.1 {status} Mock\r\nConnection: close\r\nContent-Length: {}", body.len());
        Ok(stream.get_mut().write_all(format!("{head}\r\n\r\n{body}").as_bytes())?)
    }
}

fn tls_acceptor() -> Result<SslAcceptor> {
    let mut acceptor = SslAcceptor::mozilla_intermediate_v5(SslMethod::tls())?;
    acceptor.set_certificate_chain_file(certificates::path("server.crt"))?;
    acceptor.set_private_key_file(certificates::path("server.key"), SslFiletype::PEM)?;
    Ok(acceptor.build())
}
