//! `--http`: read-only routes that answer from the latest status, and so never wait for MongoDB or Kafka.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::future::ready;
use std::net::SocketAddr;
use std::time::Duration;

use hyper::header::{ALLOW, CACHE_CONTROL, CONTENT_TYPE, HeaderValue, X_CONTENT_TYPE_OPTIONS};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tracing::info;

use super::{Status, StatusMonitor, metrics, text};
use crate::code::Code;
use crate::failure::{Failure, Result};
use crate::runtime::until_accepted;

const MAX_CONNECTIONS: usize = 64;
const MAX_REQUEST_BYTES: usize = 16 << 10;
/// The time allowed for a request and its response together.
const CONNECTION_LIMIT: Duration = Duration::from_secs(5);

const TEXT: &str = "text/plain; charset=utf-8";
const ROUTES: &str = "optail serves /metrics, /healthz, /readyz and /status\n";

pub async fn serve(address: &str, monitor: StatusMonitor) -> Result<()> {
    let (listener, address) = listen(address).await?;
    info!(code = %Code::HttpListening, address = %address, "serving status and metrics at http://{address}");
    tokio::spawn(accept(listener, monitor));
    Ok(())
}

pub async fn listen(address: &str) -> Result<(TcpListener, SocketAddr)> {
    let bound = TcpListener::bind(address).await.and_then(|listener| Ok((listener.local_addr()?, listener)));
    bound.map(|(address, listener)| (listener, address)).map_err(|error| {
        Failure::fatal(
            Code::HttpListenFailed,
            format!("cannot listen on {address:?}: {error}"),
            "give --http an address of this host, with a port that is free",
        )
    })
}

async fn accept(listener: TcpListener, monitor: StatusMonitor) {
    let mut connections = VecDeque::<JoinHandle<()>>::new();
    loop {
        let (stream, _) = until_accepted(|| listener.accept()).await;
        connections.retain(|connection| !connection.is_finished());
        // The oldest connection is closed, or idle clients could keep a liveness probe out.
        if connections.len() >= MAX_CONNECTIONS {
            connections.pop_front().iter().for_each(JoinHandle::abort);
        }
        connections.push_back(tokio::spawn(serve_connection(stream, monitor.clone())));
    }
}

async fn serve_connection(stream: TcpStream, monitor: StatusMonitor) {
    let service = service_fn(|request| ready(Ok::<_, Infallible>(answer(&request, &monitor.latest()))));
    let connection = http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .max_buf_size(MAX_REQUEST_BYTES)
        .serve_connection(TokioIo::new(stream), service);
    // A slow or malformed request concerns only its client, so it is not logged.
    drop(timeout(CONNECTION_LIMIT, connection).await);
}

fn answer<B>(request: &Request<B>, status: &Status) -> Response<String> {
    let (code, kind, body) = match request.uri().path() {
        _ if !matches!(*request.method(), Method::GET | Method::HEAD) => {
            (StatusCode::METHOD_NOT_ALLOWED, TEXT, "only GET and HEAD are served\n".to_owned())
        }
        "/healthz" => (StatusCode::OK, TEXT, "ok\n".to_owned()),
        "/readyz" if status.ready => (StatusCode::OK, TEXT, "ready\n".to_owned()),
        "/readyz" => (StatusCode::SERVICE_UNAVAILABLE, TEXT, text::reasons(status)),
        "/metrics" => (StatusCode::OK, metrics::CONTENT_TYPE, metrics::render(status)),
        "/status" => (StatusCode::OK, "application/json", format!("{:#}\n", status.to_json())),
        _ => (StatusCode::NOT_FOUND, TEXT, ROUTES.to_owned()),
    };
    let mut response = Response::new(body);
    *response.status_mut() = code;
    let headers = [
        (CONTENT_TYPE, kind),
        (ALLOW, "GET, HEAD"),
        (CACHE_CONTROL, "no-store"),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}
