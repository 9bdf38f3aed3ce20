//! Runs TLS handshakes on a thread of their own. An RSA signature takes milliseconds and anybody can
//! ask for one, while the control thread has leases to renew.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use anyhow::{Context, Result};
use rustls::ServerConfig;
use tercet_fabric::tls::{Stream, accept};
use tokio::net::TcpStream;
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use crate::support::tls::{cause_of, linger};

pub(super) struct TlsThread {
    runtime: Handle,
    /// Dropping it ends the thread.
    _running: oneshot::Sender<()>,
}

impl TlsThread {
    pub(super) fn start() -> Result<Self> {
        let (runtime, (running, ended)) =
            (Builder::new_current_thread().build()?, oneshot::channel());
        let handle = runtime.handle().clone();
        let thread = std::thread::Builder::new().name("nbd-tls".into());
        thread.spawn(move || runtime.block_on(ended)).context("starting a thread for TLS")?;
        Ok(Self { runtime: handle, _running: running })
    }

    /// `None` if the handshake has failed, and then `report` has got the cause. Dropping the future
    /// ends the handshake.
    pub(super) async fn accept(
        &self,
        stream: TcpStream,
        config: Arc<ServerConfig>,
        report: impl FnOnce(String),
    ) -> io::Result<Option<Stream<TcpStream>>> {
        // A failed handshake drops its stream, and the client has yet to read the alert.
        let spare = stream.as_fd().try_clone_to_owned()?;
        let mut task = JoinSet::new();
        task.spawn_on(async move { accept(stream, &config).await }, &self.runtime);
        match task.join_next().await.expect("it has a task")? {
            Ok(secured) => Ok(Some(secured)),
            Err(cause) => {
                report(format!("TLS failed: {}", cause_of(&cause)));
                linger(&mut TcpStream::from_std(spare.into())?).await;
                Ok(None)
            }
        }
    }
}
