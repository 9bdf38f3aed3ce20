//! The admin socket: one line of request, one JSON answer, and the connection ends.

use std::io::{ErrorKind, Read, Write};
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use tercet_fabric::PrivateUnixListener;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

use crate::doors::pause_after;
use crate::node::Node;
use crate::status::Status;

const SOCKET_NAME: &str = "admin.sock";
const STATUS_REQUEST: &str = "status\n";
const REQUEST_BYTES_MAX: u64 = 4096;
const TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) fn bind(dir: &Path) -> Result<PrivateUnixListener> {
    let path = dir.join(SOCKET_NAME);
    PrivateUnixListener::bind(&path).with_context(|| path.display().to_string())
}

/// Goes on while the process stops, so that `status` can show why that is slow.
pub(crate) async fn listen(node: Rc<Node>, listener: PrivateUnixListener) {
    loop {
        match listener.accept().await {
            Ok(stream) => {
                _ = tokio::task::spawn_local(tokio::time::timeout(
                    TIMEOUT,
                    answer(node.clone(), stream),
                ))
            }
            Err(cause) => pause_after(&node, format!("accepting on {SOCKET_NAME}: {cause}")).await,
        }
    }
}

async fn answer(node: Rc<Node>, mut stream: UnixStream) -> Result<()> {
    let mut request = String::new();
    BufReader::new((&mut stream).take(REQUEST_BYTES_MAX)).read_line(&mut request).await?;
    let answer = match request.as_str() {
        STATUS_REQUEST => serde_json::to_vec(&Status::of(&node))?,
        _ => br#"{"error": "unknown request"}"#.into(),
    };
    Ok(stream.write_all(&answer).await?)
}

pub fn query_status(dir: &Path) -> Result<Status> {
    let path = dir.join(SOCKET_NAME);
    let query = || {
        let mut stream = std::os::unix::net::UnixStream::connect(&path)?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        stream.write_all(STATUS_REQUEST.as_bytes())?;
        let mut answer = Vec::new();
        stream.read_to_end(&mut answer).map(|_| answer)
    };
    match query() {
        Ok(answer) => {
            serde_json::from_slice(&answer).context("the process's answer is not a status")
        }
        Err(cause) => match cause.kind() {
            ErrorKind::NotFound | ErrorKind::ConnectionRefused => {
                bail!("no tercet process is running in {}", dir.display())
            }
            ErrorKind::WouldBlock => {
                bail!("the process in {} does not answer; is it stopped?", dir.display())
            }
            _ => Err(cause).with_context(|| path.display().to_string()),
        },
    }
}
