//! The Prometheus endpoint. The control thread only takes snapshots; another one talks to the
//! scrapers and encodes.

mod families;
mod http;
mod mirrors;
mod scrape;
mod series;
mod snapshots;
mod totals;

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tercet_fabric::bind_tcp;
use tokio::sync::{mpsc, oneshot};

use super::Parts;
use crate::config::TlsListener;
use crate::http::Acceptor;
use crate::status::{Query, Status};
use crate::support::listen::bind_all;
use crate::support::off_thread;

/// The least time between snapshots, so that no number of scrapers can keep the control thread busy.
const PAUSE: Duration = Duration::from_millis(20);

type SnapshotRequest = (Query, oneshot::Sender<Status>);
type Snapshots = mpsc::Sender<SnapshotRequest>;

/// Returns the first real address, if one is configured.
pub(crate) async fn start(parts: &Parts) -> Result<Option<SocketAddr>> {
    let Some(address) = &parts.runtime.config.metrics else { return Ok(None) };
    let bind = async |wanted| {
        let listener = bind_tcp(wanted)?.into_std()?;
        let port = listener.local_addr()?.port();
        Ok((listener, port))
    };
    let listeners = bind_all(&address.0, bind)
        .await
        .with_context(|| format!("metrics listener {}", address.0))?;
    let (bound, (snapshots, requests)) = (listeners[0].local_addr()?, mpsc::channel(1));
    // Snapshots go on while the process stops, as `status` does.
    tokio::task::spawn_local(take_snapshots(parts.clone(), requests));
    let acceptor = Acceptor::new(&parts.runtime, TlsListener::Metrics, "metrics");
    for listener in listeners {
        let (acceptor, snapshots) = (acceptor.clone(), snapshots.clone());
        parts.runtime.spawn(async {
            off_thread(|| http::serve(listener, acceptor, snapshots))
                .await
                .context("serving metrics")
        });
    }
    Ok(Some(bound))
}

async fn take_snapshots(parts: Parts, mut requests: mpsc::Receiver<SnapshotRequest>) {
    while let Some((query, reply)) = requests.recv().await {
        let began = Instant::now();
        _ = reply.send(parts.snapshot(&query).await);
        tokio::time::sleep(PAUSE.max(began.elapsed())).await;
    }
}
