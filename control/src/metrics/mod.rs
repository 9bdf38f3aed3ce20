//! The Prometheus endpoint. The control thread only takes snapshots; another one talks to the
//! scrapers and encodes.

mod families;
mod http;

use std::net::{SocketAddr, TcpListener};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use tercet_fabric::bind_tcp;
use tokio::sync::{mpsc, oneshot};

use crate::config::MetricsAddress;
use crate::node::{Node, off_thread};
use crate::status::Status;

/// Between snapshots, so that no number of scrapers can keep the control thread busy.
const PAUSE: Duration = Duration::from_millis(20);

type Snapshots = mpsc::Sender<oneshot::Sender<Status>>;

/// Returns the real address, if one is configured.
pub(crate) async fn start(node: &Rc<Node>) -> Result<Option<SocketAddr>> {
    let Some(address) = &node.config.metrics else { return Ok(None) };
    let listener =
        bind(address).await.with_context(|| format!("metrics listener {}", address.0))?;
    let (bound, (snapshots, requests)) = (listener.local_addr()?, mpsc::channel(1));
    // It goes on while the process stops, as `status` does.
    tokio::task::spawn_local(take_snapshots(node.clone(), requests));
    node.spawn(async {
        off_thread(|| http::serve(listener, snapshots)).await.context("serving metrics")
    });
    Ok(Some(bound))
}

async fn bind(address: &MetricsAddress) -> Result<TcpListener> {
    Ok(bind_tcp(address.0.resolve().await?[0])?.into_std()?)
}

async fn take_snapshots(node: Rc<Node>, mut requests: mpsc::Receiver<oneshot::Sender<Status>>) {
    while let Some(request) = requests.recv().await {
        _ = request.send(Status::of(&node));
        tokio::time::sleep(PAUSE).await;
    }
}
