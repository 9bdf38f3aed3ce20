//! The commands' side of the API.

use std::fmt::Display;
use std::time::Duration;

use anyhow::{Context, Result};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::client::conn::http1;
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HOST};
use hyper::{Method, StatusCode};
use hyper_util::rt::TokioIo;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tercet_fabric::{HostPort, Secret};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::failure::Failure;
use super::routes::COMMANDS_PATH;
use super::token::{Scope, token};
use crate::admin::Line;
use crate::config::HttpAddress;
use crate::log::events::History;
use crate::support::refusal::{refusal, require};

const SILENCE_MAX: Duration = Duration::from_secs(5);
/// It is several times the status of a relay at its limit of volumes.
const ANSWER_BYTES_MAX: usize = 1 << 30;
const OTHER_RELEASE: &str = "the answer is malformed, so the relay may be of another release";

/// Each call blocks, and makes a connection of its own.
pub struct Client {
    address: HostPort,
    token: String,
}

impl Client {
    pub fn new(HttpAddress(address): HttpAddress, secret: &Secret) -> Self {
        Self { address, token: token(secret, Scope::Everything) }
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
        let request = hyper::Request::builder()
            .method(method)
            .uri(path)
            .header(HOST, self.address.to_string())
            .header(AUTHORIZATION, format!("Bearer {}", self.token))
            .header(CONTENT_TYPE, "application/json")
            .body(body)?;
        let stream = self.connect().await?;
        let (mut sender, connection) = self.in_time(http1::handshake(TokioIo::new(stream))).await?;
        tokio::spawn(connection);
        let answer = self.in_time(async { anyhow::Ok(sender.send_request(request).await) }).await?;
        let (head, body) = answer
            .map_err(|cause| match cause.is_parse() {
                true => refusal!(
                    NotRunning,
                    "{} does not speak HTTP; give a relay's --api",
                    self.address
                ),
                false => self.interrupted(),
            })?
            .into_parts();
        if head.status == StatusCode::OK {
            return Ok(body);
        }
        let address = &self.address;
        Err(match serde_json::from_slice(&self.receive_all(body).await?) {
            Ok(Failure { .. }) if head.status == StatusCode::UNAUTHORIZED => {
                refusal!(
                    Unauthorized,
                    "the relay at {address} has another secret than --secret-file"
                )
            }
            Ok(Failure { error, .. }) => error.code.with(error.message),
            Err(_) => refusal!(
                NotRunning,
                "{address} answers {}, and not as tercet's API does; give a relay's --api",
                head.status
            ),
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
