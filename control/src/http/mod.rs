//! What the listeners of the API and of the metrics share. They run on threads of their own.

mod connections;

use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use rustls::ServerConfig;
use serde_json::json;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use crate::config::TlsListener;
use crate::runtime::{Credentials, Runtime};
use crate::support::refusal::{ErrorCode, Refusal};
use crate::support::tls::{Stream, cause_of, linger};
pub(crate) use connections::{Connections, Standing};

/// The time allowed for a TLS handshake.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Further refusals are not recorded. The events have a tighter bound of their own.
const REFUSALS_QUEUED_MAX: usize = 64;
/// The first byte of a TLS client: the type of a handshake record.
const TLS_HANDSHAKE: u8 = 22;

/// Starts TLS on a listener's connections if it has a certificate, and reports whom it refuses.
#[derive(Clone)]
pub(crate) struct Acceptor {
    listener: TlsListener,
    credentials: watch::Receiver<Arc<Credentials>>,
    refusals: mpsc::Sender<(IpAddr, String)>,
}

impl Acceptor {
    /// Call on the control thread. `name` is what the log calls the listener.
    pub(crate) fn new(runtime: &Rc<Runtime>, listener: TlsListener, name: &'static str) -> Self {
        let (refusals, mut queue) = mpsc::channel::<(IpAddr, String)>(REFUSALS_QUEUED_MAX);
        let own = runtime.clone();
        runtime.spawn(async move {
            while let Some((peer, cause)) = queue.recv().await {
                own.log.record_refusal(
                    None,
                    &peer.to_string(),
                    &format!("the {name} client {peer}"),
                    &cause,
                );
            }
            Ok(())
        });
        Self { listener, credentials: runtime.follow_credentials(), refusals }
    }

    pub(crate) fn credentials(&self) -> Arc<Credentials> {
        self.credentials.borrow().clone()
    }

    pub(crate) fn tls_config(&self) -> Option<Arc<ServerConfig>> {
        self.credentials().certificates.server(self.listener)
    }

    pub(crate) fn note_refusal(&self, peer: IpAddr, cause: impl Into<String>) {
        _ = self.refusals.try_send((peer, cause.into()));
    }

    /// `None` if the peer has left, or has been refused.
    pub(crate) async fn accept(
        &self,
        mut stream: TcpStream,
        peer: IpAddr,
    ) -> Option<Box<dyn Stream>> {
        _ = stream.set_nodelay(true);
        let Some(config) = self.tls_config() else {
            return Some(Box::new(stream));
        };
        let handshake = async {
            let mut first = [0];
            // A probe of the port sends nothing, and is no refusal.
            stream.peek(&mut first).await.ok().filter(|&count| count > 0)?;
            if first != [TLS_HANDSHAKE] {
                self.note_refusal(peer, "it does not speak TLS, which is required");
                _ = stream.write_all(answer_in_the_clear().as_bytes()).await;
                linger(&mut stream).await;
                return None;
            }
            match TlsAcceptor::from(config).accept(stream).into_fallible().await {
                Ok(secured) => Some(Box::new(secured) as Box<dyn Stream>),
                Err((cause, mut stream)) => {
                    self.note_refusal(peer, format!("TLS failed: {}", cause_of(&cause)));
                    linger(&mut stream).await;
                    None
                }
            }
        };
        timeout(HANDSHAKE_TIMEOUT, handshake).await.ok()?
    }
}

/// It has the form of the API's failures, so that the commands show it.
fn answer_in_the_clear() -> String {
    let message = "this port speaks only TLS; use https://, and give tercet's commands --tls-ca";
    let error = Refusal { code: ErrorCode::InvalidArgument, message: message.into() };
    let body = json!({ "ok": false, "error": error }).to_string();
    format!(
        "HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\ncontent-length: {}\r\n\
         connection: close\r\n\r\n{body}",
        body.len()
    )
}
