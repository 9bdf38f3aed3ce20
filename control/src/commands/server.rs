//! The process's side of the admin socket.

use std::io;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tercet_fabric::PrivateUnixListener;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::task::spawn_local;
use tokio::time::timeout;

use super::{Source, carry_out};
use crate::admin::{Line, SOCKET_NAME};
use crate::observe::Parts;
use crate::runtime::{Caller, Runtime};
use crate::status::StatusRequest;
use crate::support::accept::accept_loop;
use crate::support::off_thread;
use crate::support::refusal::Refusal;

const REQUEST_BYTES_MAX: u64 = 64 << 10;
const TIMEOUT: Duration = Duration::from_secs(5);
const PROGRESS_EVERY: Duration = Duration::from_millis(250);

pub(crate) fn bind(runtime: &Runtime) -> Result<PrivateUnixListener> {
    let path = runtime.config.dir.join(SOCKET_NAME);
    let bind = || PrivateUnixListener::bind(&path).map_err(io::Error::from);
    runtime.directory.with_reserve(bind).with_context(|| path.display().to_string())
}

/// Goes on while the process stops, so that `status` can show why that is slow.
pub(crate) async fn listen(parts: Parts, listener: PrivateUnixListener) -> Result<()> {
    let start = |stream, _| _ = spawn_local(answer(parts.clone(), stream));
    let report = |error| parts.runtime.log.warn(format!("accepting on {SOCKET_NAME}: {error}"));
    accept_loop(async || Ok(listener.accept().await?), |_| None, start, report).await
}

async fn send(stream: &mut UnixStream, mut line: Vec<u8>) -> Result<()> {
    line.push(b'\n');
    Ok(timeout(TIMEOUT, stream.write_all(&line)).await??)
}

async fn answer(parts: Parts, mut stream: UnixStream) -> Result<()> {
    let peer = stream.peer_cred()?;
    let who = format!("user {}, process {}", peer.uid(), peer.pid().unwrap_or(0));
    let (mut request, caller) = (String::new(), Caller::new(who));
    timeout(TIMEOUT, BufReader::new((&mut stream).take(REQUEST_BYTES_MAX)).read_line(&mut request))
        .await??;
    let done = tokio::sync::Notify::new();
    let work = async {
        let line = last_line(&parts, serde_json::from_str(&request).unwrap_or_default(), &caller);
        let line = line.await;
        done.notify_one();
        line
    };
    let tell = async {
        while timeout(PROGRESS_EVERY, done.notified()).await.is_err() && !caller.is_gone() {
            let line = serde_json::to_vec(&Line::<()>::Progress(caller.progress()));
            if send(&mut stream, line.expect("text can be encoded")).await.is_err() {
                caller.note_gone();
            }
            parts.runtime.announce_change();
        }
    };
    let (line, ()) = tokio::join!(work, tell);
    send(&mut stream, line?).await
}

async fn last_line(parts: &Parts, request: Value, caller: &Caller) -> Result<Vec<u8>> {
    fn encode(answer: Result<impl Serialize>) -> Result<Vec<u8>> {
        let line = answer.map_or_else(|error| Line::Err(Refusal::of(&error)), Line::Ok);
        Ok(serde_json::to_vec(&line)?)
    }

    // An earlier release asks with the bare word.
    let request = if request == "status" { json!({ "status": {} }) } else { request };
    match StatusRequest::deserialize(&request) {
        Ok(StatusRequest { status: query }) => {
            let status = parts.answer_status(&query).await;
            // With thousands of volumes, this is most of the work.
            off_thread(|| encode(status)).await
        }
        Err(_) => encode(carry_out(parts, request, caller, Source::Socket).await),
    }
}
