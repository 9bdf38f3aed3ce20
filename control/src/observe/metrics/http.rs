//! Answers scrapers.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::Result;
use axum::extract::Query;
use hyper::body::Incoming;
use hyper::header::{ALLOW, CONTENT_TYPE};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use prometheus::{TEXT_FORMAT, TextEncoder};
use serde::Deserialize;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use super::{Snapshots, scrape};
use crate::http::{Acceptor, Connections, Standing};

const CONNECTIONS_MAX: usize = 16;
/// The time allowed for a request and its answer together.
const CONNECTION_TIME_MAX: Duration = Duration::from_secs(30);
const REQUEST_BYTES_MAX: usize = 16 << 10;
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

#[derive(Deserialize)]
struct Parameters {
    volume: Option<String>,
}

/// Blocks until the control thread takes no more snapshots.
pub(super) fn serve(
    listener: std::net::TcpListener,
    acceptor: Acceptor,
    snapshots: Snapshots,
) -> Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let listener = TcpListener::from_std(listener)?;
        let mut connections = Connections::new(CONNECTIONS_MAX, |()| Standing::Stranger);
        loop {
            let accepted = tokio::select! {
                accepted = listener.accept() => accepted,
                () = snapshots.closed() => return Ok(()),
            };
            let Ok((stream, peer)) = accepted else {
                sleep(ACCEPT_RETRY).await;
                continue;
            };
            let peer = peer.ip().to_canonical();
            connections.start(
                peer,
                (),
                converse(stream, peer, acceptor.clone(), snapshots.clone()),
            );
        }
    })
}

async fn converse(stream: TcpStream, peer: IpAddr, acceptor: Acceptor, snapshots: Snapshots) {
    let Some(stream) = acceptor.accept(stream, peer).await else { return };
    let connection = http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .max_buf_size(REQUEST_BYTES_MAX)
        .serve_connection(
            TokioIo::new(stream),
            service_fn(move |request| answer(request, snapshots.clone())),
        );
    _ = timeout(CONNECTION_TIME_MAX, connection).await;
}

async fn answer(request: Request<Incoming>, snapshots: Snapshots) -> Result<Response<String>> {
    let response = Response::builder();
    if request.uri().path() != "/metrics" {
        let response = response.status(StatusCode::NOT_FOUND);
        return Ok(response.body("the metrics are at /metrics\n".into())?);
    }
    if !matches!(*request.method(), Method::GET | Method::HEAD) {
        let response = response.status(StatusCode::METHOD_NOT_ALLOWED).header(ALLOW, "GET, HEAD");
        return Ok(response.body("use GET\n".into())?);
    }
    let volume = match Query::<Parameters>::try_from_uri(request.uri()) {
        Ok(Query(Parameters { volume })) => volume,
        Err(cause) => {
            return Ok(response.status(StatusCode::BAD_REQUEST).body(format!("{cause}\n"))?);
        }
    };
    let (is_for_volume, (reply, snapshot)) = (volume.is_some(), oneshot::channel());
    snapshots.send((scrape::query(volume), reply)).await?;
    let status = snapshot.await?;
    let families =
        if is_for_volume { scrape::of_volume(&status) } else { scrape::of_process(status) };
    if families.is_empty() {
        let response = response.status(StatusCode::NOT_FOUND);
        return Ok(response.body("this process has no volume of that name\n".into())?);
    }
    let text = TextEncoder::new().encode_to_string(&families)?;
    Ok(response.header(CONTENT_TYPE, format!("{TEXT_FORMAT}; charset=utf-8")).body(text)?)
}
