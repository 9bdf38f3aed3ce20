//! Keeps one link of one volume connected.

use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::Result;
use tercet_engine::{Command, RelayKey};
use tercet_fabric::dial;
use tercet_protocol::VolumeState;

use crate::greeting::{Greeting, Identity, Wish};
use crate::host::open_image;
use crate::node::Node;
use crate::volume::Peer;

const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE_WITHOUT_MAJORITY: Duration = Duration::from_millis(250);
/// A connection that lasted this long also starts the back-off afresh.
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

pub(crate) async fn keep_connected(
    node: Rc<Node>,
    relay: RelayKey,
    link: usize,
    identity: Identity,
) -> Result<()> {
    let volume = &node.volumes[relay.0];
    let state = &volume.links[link];
    let mut pause = FIRST_PAUSE;
    while !volume.is_in(VolumeState::Fenced) {
        match connect(&node, relay, link, identity).await {
            Ok(command) => {
                let since = Instant::now();
                state.is_attached.set(true);
                node.send(volume.core, command).await;
                node.until(|| !state.is_attached.get()).await;
                if since.elapsed() > LONGEST_PAUSE {
                    pause = FIRST_PAUSE;
                }
            }
            Err(error) if matches!(state.peer, Peer::Local(_)) && !volume.has_started.get() => {
                return Err(error);
            }
            Err(error) => volume.note_trouble(&node, link, format!("{error:#}")),
        }
        tokio::select! {
            () = tokio::time::sleep(pause) => {}
            () = async {
                tokio::time::sleep(LONGEST_PAUSE_WITHOUT_MAJORITY).await;
                node.until(|| !volume.is_in(VolumeState::Serving)).await;
            } => {}
        }
        pause = LONGEST_PAUSE.min(pause * 2);
    }
    Ok(())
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
            let replica = open_image(node, *host, name, identity).await?.key;
            Ok(Command::ConnectLoopback { relay, link, replica })
        }
        Peer::Remote(address) => {
            let offer =
                dial(address, &node.secret, &Greeting::new(name, Wish::Open { identity }).encode())
                    .await?;
            Ok(Command::ConnectLink { relay, link, connection: offer.open(&volume.owner).await? })
        }
    }
}
