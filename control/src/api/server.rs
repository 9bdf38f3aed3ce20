//! Takes the API's connections, and bounds their number and the time that they may sit idle.

use std::net::IpAddr;
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::Result;
use axum::Router;
use futures_util::future::select_all;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::control::Control;
use crate::http::{Acceptor, Connections, Standing};

const CONNECTIONS_MAX: usize = 256;
/// The time that a peer has to take an answer and to send its next request.
const IDLE_MAX: Duration = Duration::from_secs(30);
const HEAD_BYTES_MAX: usize = 16 << 10;
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// What one connection is doing. Each of its requests has this as an extension.
#[derive(Clone, Default)]
pub(super) struct Activity(watch::Sender<State>);

#[derive(Clone, Copy, Default)]
struct State {
    has_shown_token: bool,
    /// While this is above 0, the peer waits for the relay, and not the other way round.
    answers_due: usize,
}

/// The address that a request has come from. Each request has this as an extension.
#[derive(Clone, Copy)]
pub(super) struct Peer(pub IpAddr);

/// Keeps a connection from counting as idle.
pub(super) struct Working(Activity);

impl Activity {
    /// Call only for a request that has shown a token.
    pub(super) fn begin_work(&self) -> Working {
        self.0.send_modify(|state| {
            *state = State { has_shown_token: true, answers_due: state.answers_due + 1 };
        });
        Working(self.clone())
    }

    fn standing(&self) -> Standing {
        match *self.0.borrow() {
            State { answers_due: 1.., .. } => Standing::Waiting,
            State { has_shown_token: true, .. } => Standing::Idle,
            _ => Standing::Stranger,
        }
    }

    async fn until_idle_too_long(&self) {
        let mut states = self.0.subscribe();
        loop {
            _ = states.wait_for(|state| state.answers_due == 0).await;
            if timeout(IDLE_MAX, states.changed()).await.is_err() {
                return;
            }
        }
    }
}

impl Drop for Working {
    fn drop(&mut self) {
        self.0.0.send_modify(|state| state.answers_due -= 1);
    }
}

#[derive(Clone)]
pub(super) struct Server {
    pub acceptor: Acceptor,
    pub router: Router<Control>,
    pub control: Control,
}

/// Blocks until the control thread has ended.
pub(super) fn serve(listeners: Vec<std::net::TcpListener>, server: Server) -> Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let listeners = listeners.into_iter().map(TcpListener::from_std);
        let listeners = listeners.collect::<Result<Vec<_>, _>>()?;
        tokio::select! {
            () = accept(&listeners, &server) => {}
            () = server.control.clone().ended() => {}
        }
        Ok(())
    })
}

async fn accept(listeners: &[TcpListener], server: &Server) {
    let mut connections = Connections::new(CONNECTIONS_MAX, Activity::standing);
    loop {
        let accepted = select_all(listeners.iter().map(|listener| Box::pin(listener.accept())));
        let Ok((stream, peer)) = accepted.await.0 else {
            sleep(ACCEPT_RETRY).await;
            continue;
        };
        let (peer, activity) = (peer.ip().to_canonical(), Activity::default());
        connections.start(peer, activity.clone(), converse(stream, peer, server.clone(), activity));
        // The new connection gets to show its token before further ones can push it out.
        tokio::task::yield_now().await;
    }
}

async fn converse(stream: TcpStream, peer: IpAddr, server: Server, activity: Activity) {
    let Some(stream) = server.acceptor.accept(stream, peer).await else { return };
    // The router is made for the first request, so that a silent connection costs little.
    let service = LazyLock::new(move || {
        let control = server.control.for_peer(peer, server.acceptor.tls_config().is_some());
        TowerToHyperService::new(server.router.with_state::<()>(control))
    });
    let marked = activity.clone();
    let service = hyper::service::service_fn(move |mut request: hyper::Request<_>| {
        request.extensions_mut().insert(marked.clone());
        request.extensions_mut().insert(Peer(peer));
        hyper::service::Service::call(&*service, request)
    });
    let connection = http1::Builder::new()
        .max_buf_size(HEAD_BYTES_MAX)
        .serve_connection(TokioIo::new(stream), service);
    tokio::select! {
        _ = connection => {}
        () = activity.until_idle_too_long() => {}
    }
}
