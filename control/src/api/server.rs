//! Takes the API's connections, and bounds their number and the time that they may sit idle.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::Result;
use axum::Router;
use futures_util::future::select_all;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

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

/// Blocks until `end`.
pub(super) fn serve(
    listeners: Vec<std::net::TcpListener>,
    router: Router,
    end: impl Future<Output = ()>,
) -> Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let listeners = listeners.into_iter().map(TcpListener::from_std);
        let listeners = listeners.collect::<Result<Vec<_>, _>>()?;
        tokio::select! {
            () = accept(&listeners, &router) => {}
            () = end => {}
        }
        Ok(())
    })
}

async fn accept(listeners: &[TcpListener], router: &Router) {
    let mut connections = VecDeque::<(Activity, JoinHandle<()>)>::new();
    loop {
        let accepted = select_all(listeners.iter().map(|listener| Box::pin(listener.accept())));
        let Ok((stream, _)) = accepted.await.0 else {
            sleep(ACCEPT_RETRY).await;
            continue;
        };
        connections.retain(|(_, task)| !task.is_finished());
        if connections.len() == CONNECTIONS_MAX {
            // Strangers make room first, so that they cannot shut out whoever has a token.
            let states = connections.iter().map(|(activity, _)| *activity.0.borrow()).enumerate();
            let idle = states.filter(|(_, state)| state.answers_due == 0);
            let Some((oldest, _)) = idle.min_by_key(|(_, state)| state.has_shown_token) else {
                continue;
            };
            connections.remove(oldest).inspect(|(_, task)| task.abort());
        }
        let activity = Activity::default();
        let task = tokio::spawn(converse(stream, router.clone(), activity.clone()));
        connections.push_back((activity, task));
        // The new connection gets to show its token before further ones can push it out.
        tokio::task::yield_now().await;
    }
}

async fn converse(stream: TcpStream, router: Router, activity: Activity) {
    _ = stream.set_nodelay(true);
    let service = TowerToHyperService::new(router);
    let marked = activity.clone();
    let service = hyper::service::service_fn(move |mut request: hyper::Request<_>| {
        request.extensions_mut().insert(marked.clone());
        hyper::service::Service::call(&service, request)
    });
    let connection = http1::Builder::new()
        .max_buf_size(HEAD_BYTES_MAX)
        .serve_connection(TokioIo::new(stream), service);
    tokio::select! {
        _ = connection => {}
        () = activity.until_idle_too_long() => {}
    }
}
