//! The admin socket: one line of JSON as the request, one JSON answer, and the connection ends.

use std::io::{ErrorKind, Read, Write};
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tercet_engine::{Command, Order, RelayKey};
use tercet_fabric::PrivateUnixListener;
use tercet_protocol::{RelayStatus, ReplicaState, ReplicaStatus, VolumeState};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tracing::info;

use crate::config::{Rate, Size, VolumeName};
use crate::doors::pause_after;
use crate::node::Node;
use crate::status::Status;

const SOCKET_NAME: &str = "admin.sock";
const REQUEST_BYTES_MAX: u64 = 4096;
const TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Request {
    Status,
    /// Without a name, for the one volume that the process relays.
    Change {
        volume: Option<VolumeName>,
        change: VolumeChange,
    },
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum VolumeChange {
    /// It holds until the process stops.
    RepairRate(Rate),
    /// For the recovery that is waiting now.
    AcceptLoss,
}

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
    let answer = match serde_json::from_str(&request) {
        Ok(Request::Status) => Ok(serde_json::to_value(Status::of(&node))?),
        Ok(Request::Change { volume, change }) => {
            apply(&node, volume, change).await.map(|()| Value::Null)
        }
        Err(cause) => Err(anyhow!("the process does not know this request: {cause}")),
    };
    let answer = answer.map_err(|error| format!("{error:#}"));
    Ok(stream.write_all(&serde_json::to_vec(&answer)?).await?)
}

async fn apply(node: &Node, name: Option<VolumeName>, change: VolumeChange) -> Result<()> {
    let names = || node.volumes.iter().map(|volume| &volume.config.name);
    let index = match (name, node.volumes.len()) {
        (_, 0) => bail!("this process relays no volume; give the relay's --dir"),
        (Some(name), _) => (names().position(|other| *other == name))
            .with_context(|| format!("this process relays no volume named {name}"))?,
        (None, 1) => 0,
        (None, count) => bail!("this process relays {count} volumes; name one with --volume"),
    };
    let (relay, volume) = (RelayKey(index), &node.volumes[index]);
    let name = &volume.config.name;
    let order = match change {
        VolumeChange::RepairRate(rate) => {
            volume.repair_rate.set(rate);
            info!("{name}: repairs are capped at {}/s", Size(rate.bytes_per_second()));
            Order::SetRepairRate(rate.bytes_per_second())
        }
        VolumeChange::AcceptLoss => {
            let status = volume.status.borrow();
            let is_following = |replica: &ReplicaStatus| {
                matches!(replica.state, ReplicaState::Current | ReplicaState::Repairing)
            };
            let waits = |status: &RelayStatus| {
                status.state == VolumeState::Recovering && !status.replicas.iter().any(is_following)
            };
            ensure!(
                status.as_ref().is_some_and(waits),
                "{name} has no majority that waits for absent members, so there is no loss to accept; see `tercet status`"
            );
            Order::AcceptLoss
        }
    };
    node.send(volume.core, Command::Order { relay, number: 0, order }).await;
    Ok(())
}

pub fn query_status(dir: &Path) -> Result<Status> {
    ask(dir, &Request::Status)
}

pub fn change_volume(dir: &Path, volume: Option<VolumeName>, change: VolumeChange) -> Result<()> {
    ask(dir, &Request::Change { volume, change })
}

fn ask<T: DeserializeOwned>(dir: &Path, request: &Request) -> Result<T> {
    let request = serde_json::to_string(request)? + "\n";
    let path = dir.join(SOCKET_NAME);
    let query = || {
        let mut stream = std::os::unix::net::UnixStream::connect(&path)?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        stream.write_all(request.as_bytes())?;
        let mut answer = Vec::new();
        stream.read_to_end(&mut answer).map(|_| answer)
    };
    match query() {
        Ok(answer) => {
            let answer: Result<T, String> =
                serde_json::from_slice(&answer).context("the process's answer is malformed")?;
            answer.map_err(anyhow::Error::msg)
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
