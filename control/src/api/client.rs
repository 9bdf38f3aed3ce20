//! The commands' side of the API.

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::client::conn::http1;
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HOST};
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tercet_fabric::{HostPort, Secrets};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::failure::Failure;
use super::routes::COMMANDS_PATH;
use super::token::{Scope, token};
use crate::admin::Line;
use crate::config::{ServerAddress, client_config};
use crate::log::events::History;
use crate::support::refusal::{refusal, require};
use crate::support::tls;

const SILENCE_MAX: Duration = Duration::from_secs(5);
/// It is several times the status of a relay at its limit of volumes.
const ANSWER_BYTES_MAX: usize = 1 << 30;
const OTHER_RELEASE: &str = "the answer is malformed, so the relay may be of another release";

/// Each call blocks, and makes a connection of its own.
pub struct Client {
    address: HostPort,
    /// With this, nothing is sent without TLS.
    tls: Option<Arc<ClientConfig>>,
    /// That of the secret, and during a rotation that of the retiring one.
    tokens: Vec<String>,
}

impl Client {
    /// `authorities` is the file of those that the relay's certificate may come from.
    pub fn new(
        address: &ServerAddress,
        authorities: Option<&Path>,
        secrets: &Secrets,
    ) -> Result<Self> {
        address.check_scheme(authorities.is_some(), "--tls-ca FILE")?;
        Ok(Self {
            address: address.place.clone(),
            tls: authorities.map(client_config).transpose()?,
            tokens: secrets.iter().map(|secret| token(secret, Scope::Everything)).collect(),
        })
    }

    /// Does what [`admin::ask`](crate::admin::ask) does on the relay's own host.
    pub fn ask<T: DeserializeOwned>(
        &self,
        request: &impl Serialize,
        mut progress: impl FnMut(&str),
    ) -> Result<T> {
        let request = serde_json::to_string(request)?;
        block_on(async {
            let mut body = self.send(Method::POST, COMMANDS_PATH, request).await?;
            let (mut received, mut searched) = (Vec::new(), 0);
            loop {
                let Some(end) = received[searched..].iter().position(|&byte| byte == b'\n') else {
                    searched = received.len();
                    if !self.receive(&mut body, &mut received).await? {
                        return Err(self.interrupted());
                    }
                    continue;
                };
                match serde_json::from_slice(&received[..searched + end]).context(OTHER_RELEASE)? {
                    Line::Progress(text) => progress(&text),
                    Line::Ok(answer) => return Ok(answer),
                    Line::Err(error) => return Err(error.into()),
                }
                received.drain(..=std::mem::take(&mut searched) + end);
            }
        })
    }

    pub fn events(&self) -> Result<History> {
        block_on(async {
            let body = self.send(Method::GET, "/v1/events", String::new()).await?;
            serde_json::from_slice(&self.receive_all(body).await?).context(OTHER_RELEASE)
        })
    }

    /// Returns the body of a success.
    async fn send(&self, method: Method, path: &str, body: String) -> Result<Incoming> {
        let address = &self.address;
        for token in &self.tokens {
            let request = Request::builder()
                .method(&method)
                .uri(path)
                .header(HOST, address.to_string())
                .header(AUTHORIZATION, format!("Bearer {token}"))
                .header(CONTENT_TYPE, "application/json")
                .body(body.clone())?;
            let (head, body) = self.exchange(request).await?.into_parts();
            if head.status == StatusCode::OK {
                return Ok(body);
            }
            match serde_json::from_slice(&self.receive_all(body).await?) {
                // The relay has done nothing, so the request can be repeated.
                Ok(Failure { .. }) if head.status == StatusCode::UNAUTHORIZED => {}
                Ok(Failure { error, .. }) => return Err(error.code.with(error.message)),
                Err(_) => {
                    return Err(refusal!(
                        NotRunning,
                        "{address} answers {}, and not as tercet's API does; give a relay's --api",
                        head.status
                    ));
                }
            }
        }
        Err(refusal!(Unauthorized, "the relay at {address} has another secret than --secret-file"))
    }

    async fn exchange(&self, request: Request<String>) -> Result<Response<Incoming>> {
        let address = &self.address;
        let secured = tls::connect(self.connect().await?, &address.host, self.tls.clone());
        let stream = self
            .in_time(async { anyhow::Ok(secured.await) })
            .await?
            .map_err(|cause| refusal!(Unauthorized, "the relay at {address}: {cause:#}"))?;
        let (mut sender, connection) = self.in_time(http1::handshake(TokioIo::new(stream))).await?;
        tokio::spawn(connection);
        let answer = self.in_time(async { anyhow::Ok(sender.send_request(request).await) }).await?;
        answer.map_err(|cause| match cause.is_parse() {
            true => refusal!(NotRunning, "{address} does not speak HTTP; give a relay's --api"),
            false => self.interrupted(),
        })
    }

    fn interrupted(&self) -> anyhow::Error {
        refusal!(
            Interrupted,
            "the connection to {} ended before the answer; a change that had begun goes on",
            self.address
        )
    }

    async fn connect(&self) -> Result<TcpStream> {
        let mut failure = None;
        for address in self.in_time(self.address.resolve()).await? {
            match self.in_time(TcpStream::connect(address)).await {
                Ok(stream) => return Ok(stream),
                Err(error) => failure = Some(error),
            }
        }
        Err(failure.expect("a name stands for at least one address"))
    }

    /// Appends the next piece of the body. Returns false if there is none, or the connection broke.
    async fn receive(&self, body: &mut Incoming, received: &mut Vec<u8>) -> Result<bool> {
        let frame = self.in_time(async { anyhow::Ok(body.frame().await) }).await?;
        let Some(Ok(frame)) = frame else { return Ok(false) };
        received.extend_from_slice(&frame.into_data().unwrap_or_default());
        require!(
            received.len() <= ANSWER_BYTES_MAX,
            LimitReached,
            "the answer of {} has no end",
            self.address
        );
        Ok(true)
    }

    async fn receive_all(&self, mut body: Incoming) -> Result<Vec<u8>> {
        let mut received = Vec::new();
        while self.receive(&mut body, &mut received).await? {}
        Ok(received)
    }

    async fn in_time<T>(&self, step: impl Future<Output = Result<T, impl Display>>) -> Result<T> {
        let address = &self.address;
        timeout(SILENCE_MAX, step)
            .await
            .map_err(|_| {
                refusal!(NotRunning, "the relay at {address} does not answer; is it stopped?")
            })?
            .map_err(|cause| refusal!(NotRunning, "no tercet API answers at {address}: {cause}"))
    }
}

fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(work);
    // A name lookup that hangs is not waited for.
    runtime.shutdown_background();
    result
}
