//! The command's side of the admin socket.

use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Line, SOCKET_NAME};
use crate::status::{Query, Status, StatusRequest};
use crate::support::refusal::refusal;

const SILENCE_MAX: Duration = Duration::from_secs(5);
const READ_BYTES: usize = 256 << 10;

pub fn query_status(dir: &Path) -> Result<Status> {
    ask(dir, &StatusRequest { status: Query::default() }, |_| {})
}

/// The timeout comes first, since `connect` itself waits when a frozen process's backlog is full.
fn connect(path: &Path) -> io::Result<UnixStream> {
    let socket =
        net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    let stream = UnixStream::from(socket);
    stream.set_write_timeout(Some(SILENCE_MAX))?;
    net::connect(&stream, &SocketAddrUnix::new(path)?)?;
    Ok(stream)
}

const OTHER_RELEASE: &str = "the process's answer is malformed, so it may be of another release; \
    ask it with the tercet that it runs, /proc/PID/exe, or restart it with this one";

/// `request` is a [`Request`](super::Request) or a [`StatusRequest`].
pub fn ask<T: DeserializeOwned>(
    dir: &Path,
    request: &impl Serialize,
    mut progress: impl FnMut(&str),
) -> Result<T> {
    let (request, path) = (serde_json::to_string(request)? + "\n", dir.join(SOCKET_NAME));
    let explain = |cause: io::Error| match cause.kind() {
        ErrorKind::NotFound | ErrorKind::ConnectionRefused => {
            refusal!(NotRunning, "no tercet process is running in {}", dir.display())
        }
        ErrorKind::WouldBlock => {
            refusal!(NotRunning, "the process in {} does not answer; is it stopped?", dir.display())
        }
        ErrorKind::PermissionDenied => {
            refusal!(
                NotRunning,
                "{}: {cause}; run this as the process's user, or as root",
                path.display()
            )
        }
        _ => refusal!(NotRunning, "{}: {cause}", path.display()),
    };
    let mut stream = connect(&path).map_err(explain)?;
    stream.set_read_timeout(Some(SILENCE_MAX))?;
    stream.write_all(request.as_bytes()).map_err(explain)?;
    for line in BufReader::with_capacity(READ_BYTES, stream).lines() {
        match serde_json::from_str(&line.map_err(explain)?).context(OTHER_RELEASE)? {
            Line::Progress(text) => progress(&text),
            Line::Ok(answer) => return Ok(answer),
            Line::Err(error) => return Err(error.into()),
        }
    }
    Err(refusal!(
        Interrupted,
        "the process ended before it answered; a change that it had begun goes on when it is back"
    ))
}
