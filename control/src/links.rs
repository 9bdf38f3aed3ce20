//! Keeps one link of one volume connected.

use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use tercet_engine::{Command, RelayKey};
use tercet_fabric::dial;
use tercet_protocol::{ReplicaState, VolumeState};

use crate::greeting::{Greeting, Identity, Opened, Wish};
use crate::host::open_image;
use crate::node::Node;
use crate::volume::{Peer, Volume};

const LONGEST_PAUSE_WITHOUT_MAJORITY: Duration = Duration::from_millis(250);
/// A replica that has been current for this long starts the back-off afresh.
const FORGIVEN_AFTER: Duration = Duration::from_secs(5);

struct Backoff {
    first: Duration,
    factor: u32,
    longest: Duration,
}

/// Trying costs the volume nothing.
const AFTER_ABSENCE: Backoff =
    Backoff { first: Duration::from_millis(10), factor: 2, longest: Duration::from_secs(1) };
/// Each try costs a repair, and may cost the clients a pause.
const AFTER_DISMISSAL: Backoff =
    Backoff { first: Duration::from_millis(100), factor: 4, longest: Duration::from_secs(5) };

impl Backoff {
    /// Counts one more failure, and returns the pause after it.
    fn after(&self, failures: &mut u32) -> Duration {
        let growth = self.factor.saturating_pow(*failures);
        *failures = failures.saturating_add(1);
        self.first.saturating_mul(growth).min(self.longest)
    }
}

pub(crate) async fn keep_connected(
    node: Rc<Node>,
    relay: RelayKey,
    link: usize,
    identity: Identity,
) -> Result<()> {
    let volume = &node.volumes[relay.0];
    let state = &volume.links[link];
    let (mut absences, mut dismissals) = (0, 0);
    while !volume.is_in(VolumeState::Fenced) {
        let attempt = connect(&node, relay, link, identity).await;
        state.is_unreachable.set(attempt.is_err());
        match attempt {
            Ok(command) => {
                state.is_attached.set(true);
                node.send(volume.core, command).await;
                tokio::select! {
                    () = node.until(|| !state.is_attached.get()) => {}
                    () = proves_itself(&node, volume, link) => (absences, dismissals) = (0, 0),
                }
                node.until(|| !state.is_attached.get()).await;
            }
            Err(error) if cannot_start(volume) => return Err(error),
            Err(error) => volume.note_trouble(&node, link, "down", format!("{error:#}")),
        }
        let pause = if state.was_dismissed.take() {
            AFTER_DISMISSAL.after(&mut dismissals)
        } else {
            AFTER_ABSENCE.after(&mut absences)
        };
        tokio::select! {
            () = tokio::time::sleep(pause) => {}
            () = async {
                tokio::time::sleep(LONGEST_PAUSE_WITHOUT_MAJORITY).await;
                node.until(|| !volume.is_in(VolumeState::Serving)).await;
            } => {}
        }
    }
    Ok(())
}

async fn proves_itself(node: &Node, volume: &Volume, link: usize) {
    node.until(|| volume.replica_state(link) == ReplicaState::Current).await;
    tokio::time::sleep(FORGIVEN_AFTER).await;
}

/// Whether this process's own replicas leave no majority to wait for.
fn cannot_start(volume: &Volume) -> bool {
    let failed = (volume.links.iter())
        .filter(|link| matches!(link.peer, Peer::Local(_)) && link.is_unreachable.get());
    !volume.has_served.get() && volume.links.len() - failed.count() <= volume.links.len() / 2
}

async fn connect(
    node: &Rc<Node>,
    relay: RelayKey,
    link: usize,
    identity: Identity,
) -> Result<Command> {
    let volume = &node.volumes[relay.0];
    let name = &volume.config.name;
    match &volume.links[link].peer {
        Peer::Local(host) => {
            let image = open_image(node, *host, name, identity).await?;
            volume.links[link].store.replace(Some(image.store.name().into()));
            Ok(Command::ConnectLoopback { relay, link, replica: image.key })
        }
        Peer::Remote(address) => {
            let greeting = Greeting::new(name, Wish::Open { identity });
            let offer = dial(address, &node.secret, &greeting.encode()).await?;
            let Opened { replica, store } =
                serde_json::from_slice(offer.reply()).context("a malformed reply")?;
            volume.links[link].store.replace(Some(store));
            let connection = offer.open(&volume.owner).await?;
            Ok(Command::ConnectLink { relay, link, replica, connection })
        }
    }
}
