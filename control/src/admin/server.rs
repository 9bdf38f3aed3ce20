//! The process's side of the admin socket.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, to_value};
use tercet_fabric::PrivateUnixListener;
use tercet_protocol::VolumeState;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::time::timeout;

use super::{Line, Request, SOCKET_NAME, VolumeChange};
use crate::config::VolumeName;
use crate::doors::pause_after;
use crate::node::Node;
use crate::status::Status;
use crate::volume::{Life, Volume};
use crate::{changes, failover, members, verify};

const REQUEST_BYTES_MAX: u64 = 64 << 10;
const TIMEOUT: Duration = Duration::from_secs(5);
const PROGRESS_EVERY: Duration = Duration::from_millis(250);

/// Whoever gave a command. A command is never cancelled halfway, but it need not wait for nobody.
#[derive(Default)]
pub(crate) struct Caller {
    progress: RefCell<String>,
    is_gone: Cell<bool>,
}

impl Caller {
    pub(crate) fn is_gone(&self) -> bool {
        self.is_gone.get()
    }

    /// Until `awaited` no longer says what it waits for.
    pub(crate) async fn wait(
        &self,
        node: &Node,
        mut awaited: impl FnMut() -> Option<String>,
    ) -> Result<()> {
        let mut is_done = false;
        node.until(|| {
            is_done = awaited().map(|text| self.progress.replace(text)).is_none();
            is_done || self.is_gone() || node.is_stopping.get()
        })
        .await;
        ensure!(
            is_done,
            "the process is stopping; a change that it has begun goes on when it is back"
        );
        Ok(())
    }

    /// The same, for as long as this relay has the volume.
    pub(crate) async fn wait_with(
        &self,
        node: &Node,
        volume: &Volume,
        mut awaited: impl FnMut() -> Option<String>,
    ) -> Result<()> {
        let is_here = || volume.life.get() == Life::OnCore && !volume.is_in(VolumeState::Fenced);
        self.wait(node, || awaited().filter(|_| is_here())).await?;
        ensure!(
            awaited().is_none(),
            "another relay has taken {} over; see `tercet status` there",
            volume.name()
        );
        Ok(())
    }
}

pub(crate) fn bind(node: &Node) -> Result<PrivateUnixListener> {
    let path = node.config.dir.join(SOCKET_NAME);
    let bind = || PrivateUnixListener::bind(&path).map_err(std::io::Error::from);
    node.directory.with_reserve(bind).with_context(|| path.display().to_string())
}

/// Goes on while the process stops, so that `status` can show why that is slow.
pub(crate) async fn listen(node: Rc<Node>, listener: PrivateUnixListener) {
    loop {
        match listener.accept().await {
            Ok(stream) => _ = tokio::task::spawn_local(answer(node.clone(), stream)),
            Err(cause) => pause_after(&node, format!("accepting on {SOCKET_NAME}: {cause}")).await,
        }
    }
}

async fn send(stream: &mut UnixStream, line: Line<Value>) -> Result<()> {
    let line = serde_json::to_string(&line)? + "\n";
    Ok(timeout(TIMEOUT, stream.write_all(line.as_bytes())).await??)
}

async fn answer(node: Rc<Node>, mut stream: UnixStream) -> Result<()> {
    let (mut request, caller) = (String::new(), Caller::default());
    timeout(TIMEOUT, BufReader::new((&mut stream).take(REQUEST_BYTES_MAX)).read_line(&mut request))
        .await??;
    let done = tokio::sync::Notify::new();
    let work = async {
        let answer = carry_out(&node, &request, &caller).await;
        done.notify_one();
        answer
    };
    let tell = async {
        while timeout(PROGRESS_EVERY, done.notified()).await.is_err() && !caller.is_gone() {
            let progress = Line::Progress(caller.progress.borrow().clone());
            caller.is_gone.set(send(&mut stream, progress).await.is_err());
            node.announce_change();
        }
    };
    let (answer, ()) = tokio::join!(work, tell);
    send(&mut stream, answer.map_or_else(|error| Line::Err(format!("{error:#}")), Line::Ok)).await
}

async fn carry_out(node: &Rc<Node>, request: &str, caller: &Caller) -> Result<Value> {
    let request =
        serde_json::from_str(request).context("the process does not know this request")?;
    if !matches!(request, Request::Status) {
        ensure!(node.config.is_relay(), "this process relays no volume; give the relay's --dir");
        ensure!(
            node.is_listening.get() && !node.is_stopping.get(),
            "the process is starting or stopping"
        );
    }
    let sentence = match request {
        Request::Status => return Ok(to_value(Status::of(node))?),
        Request::Create { volume, size, replicas, durability, nvme_hosts } => {
            changes::create(node, caller, volume, size, replicas, durability, nvme_hosts).await
        }
        Request::Delete { volume, force } => changes::delete(node, &volume, force).await,
        Request::Handover { volume, to } => failover::hand_over(node, caller, volume, to).await,
        Request::Change { volume, change } => {
            let volume = &choose(node, volume)?;
            match change {
                VolumeChange::RepairRate(rate) => {
                    changes::set_repair_rate(node, volume, rate).await
                }
                VolumeChange::AcceptLoss { dry_run } => {
                    changes::accept_loss(node, volume, dry_run).await
                }
                VolumeChange::Grow(size) => changes::grow(node, caller, volume, size).await,
                VolumeChange::Members { add, remove } => {
                    members::change(node, caller, volume, add, remove).await
                }
                VolumeChange::Verify { repair, rate } => {
                    return Ok(to_value(verify::run(node, caller, volume, repair, rate).await?)?);
                }
            }
        }
    };
    sentence.map(Value::String)
}

fn choose(node: &Node, name: Option<VolumeName>) -> Result<Rc<Volume>> {
    let name = match (name, &node.names()[..]) {
        (Some(name), names) if names.contains(&name) => name,
        (Some(name), _) => bail!("this process relays no volume named {name}"),
        (None, [only]) => only.clone(),
        (None, []) => bail!("this process relays no volume; see `tercet volume create`"),
        (None, names) => {
            bail!("this process relays {} volumes; name one with --volume", names.len())
        }
    };
    node.served_volume(&name)
}
