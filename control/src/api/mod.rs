//! The HTTP API. A thread of its own talks HTTP, and the control thread carries out what is asked.

mod client;
mod control;
mod failure;
mod guard;
mod routes;
mod server;
mod token;

use std::net::SocketAddr;

use anyhow::{Context, Result};
use tercet_fabric::bind_tcp;

use crate::config::TlsListener;
use crate::http::Acceptor;
use crate::observe::Parts;
use crate::support::listen::bind_all;
use crate::support::off_thread;
pub use client::Client;
use control::Control;
use server::Server;
pub use token::{Scope, token};

/// Returns the first real address, if one is configured.
pub(crate) async fn start(parts: &Parts) -> Result<Option<SocketAddr>> {
    let Some(address) = &parts.runtime.config.api else { return Ok(None) };
    let bind = async |wanted| {
        let listener = bind_tcp(wanted)?.into_std()?;
        let port = listener.local_addr()?.port();
        Ok((listener, port))
    };
    let listeners =
        bind_all(&address.0, bind).await.with_context(|| format!("API listener {}", address.0))?;
    let (bound, control) = (listeners[0].local_addr()?, Control::start(parts.clone()));
    let acceptor = Acceptor::new(&parts.runtime, TlsListener::Api, "API");
    let serve = move || {
        let router = routes::router(acceptor.clone());
        server::serve(listeners, Server { acceptor, router, control })
    };
    parts.runtime.spawn(async { off_thread(serve).await.context("serving the API") });
    Ok(Some(bound))
}
