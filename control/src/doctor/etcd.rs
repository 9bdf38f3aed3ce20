//! Asks each endpoint of etcd for its health, and tries the config's credentials there.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures_util::future::join_all;
use serde_json::Value;
use tercet_fabric::HostPort;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::{Check, Finding};
use crate::config::{Config, EtcdCredentials};
use crate::etcd;

const TIMEOUT: Duration = Duration::from_secs(10);
const ANSWER_BYTES_MAX: u64 = 16 << 10;

const ETCD: Check = Check("etcd");

pub(super) async fn examine(config: &Config) -> Vec<Finding> {
    match EtcdCredentials::read(config) {
        Ok(credentials) => {
            let places = config.etcd.iter().map(|endpoint| &endpoint.place);
            join_all(places.map(|place| examine_one(place, &config.etcd_prefix, &credentials)))
                .await
        }
        Err(error) => {
            let fix = "correct that, and run this as a user who may read the files";
            vec![ETCD.error(format!("it was not asked: {error:#}"), fix)]
        }
    }
}

async fn examine_one(place: &HostPort, prefix: &str, credentials: &EtcdCredentials) -> Finding {
    let (start, is_open) = (Instant::now(), *credentials == EtcdCredentials::default());
    let ask = async {
        if !is_open {
            return Ok(etcd::examine(place, prefix, credentials).await?.is_empty());
        }
        if !is_healthy(place).await? {
            return Ok(false);
        }
        // etcd tells its health to anybody, even if it gives nothing else without a login.
        match etcd::examine(place, prefix, credentials).await {
            Err(error) if etcd::asks_for_login(&error) => Err(error),
            _ => Ok(true),
        }
    };
    match timeout(TIMEOUT, ask).await.context("it does not answer").flatten() {
        Ok(true) => {
            ETCD.ok(format!("{place}: healthy, and it answered in {:.1?}", start.elapsed()))
        }
        Ok(false) => ETCD.error(
            format!("{place}: it answers, but says that it is not healthy"),
            "bring back a majority of etcd's members, and see `etcdctl alarm list`",
        ),
        Err(error) if is_open && !etcd::asks_for_login(&error) => ETCD.error(
            format!("{place}: {error:#}"),
            "start etcd there, with this address in its --listen-client-urls; for https://, give \
             `etcd_ca`",
        ),
        Err(error) => ETCD.error(
            format!("{place}: {error:#}"),
            "check that etcd runs there, that it and this host trust each other's authority, and \
             that the user's role may read and write `etcd_prefix`",
        ),
    }
}

/// etcd answers plain HTTP on the port of its clients.
async fn is_healthy(place: &HostPort) -> Result<bool> {
    let mut stream = TcpStream::connect(&place.resolve().await?[..]).await?;
    stream.write_all(format!("GET /health HTTP/1.0\r\nHost: {place}\r\n\r\n").as_bytes()).await?;
    let mut answer = Vec::new();
    stream.take(ANSWER_BYTES_MAX).read_to_end(&mut answer).await?;
    let answer = String::from_utf8_lossy(&answer);
    let body = answer
        .split_once("\r\n\r\n")
        .and_then(|(_, body)| serde_json::from_str::<Value>(body).ok());
    let health = body.and_then(|body| Some(body.get("health")? == "true"));
    health.context("what answers there is not etcd without TLS")
}
