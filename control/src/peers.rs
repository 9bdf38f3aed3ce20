//! Fabric listeners: each peer proves the secret, and then its request is granted or refused.

use std::rc::Rc;
use std::sync::Arc;

use anyhow::Result;
use tercet_fabric::{ConnectRequest, Listener};
use tokio::sync::Semaphore;

use crate::doors::{HANDSHAKES_MAX, pause_after};
use crate::node::Node;

pub(crate) async fn listen(
    node: Rc<Node>,
    mut listener: Listener,
    welcome: impl AsyncFn(&Rc<Node>, ConnectRequest) -> Result<()> + Copy + 'static,
) -> Result<()> {
    let handshakes = Arc::new(Semaphore::new(HANDSHAKES_MAX));
    loop {
        let permit = handshakes.clone().acquire_owned().await?;
        let incoming = match listener.accept().await {
            Ok(incoming) => incoming,
            Err(error) => {
                pause_after(&node, format!("{}: {error}", listener.address())).await;
                continue;
            }
        };
        let for_task = node.clone();
        node.spawn(async move {
            let peer = incoming.peer().to_owned();
            if let Err(error) =
                async { welcome(&for_task, incoming.authenticate().await?).await }.await
            {
                for_task.throttle.warn(format!("turned away {peer}: {error:#}"));
            }
            drop(permit);
            Ok(())
        });
    }
}

/// Tells the peer why, and gives the same reason back for the log.
pub(crate) async fn refuse(request: ConnectRequest, error: anyhow::Error) -> Result<()> {
    request.reject(&format!("{error:#}")).await;
    Err(error)
}
