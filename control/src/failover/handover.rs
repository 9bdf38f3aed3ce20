//! `tercet handover`: asks a volume's relay, through etcd, to finish and pass it on.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use tercet_protocol::RunId;

use super::board::{Board, Owner, Service};
use super::session::Session;
use crate::admin::Caller;
use crate::config::VolumeName;
use crate::node::Node;

const ATTEMPTS_MAX: usize = 20;
const WAIT_TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) async fn hand_over(
    node: &Node,
    caller: &Caller,
    volume: Option<VolumeName>,
    to: Option<String>,
) -> Result<String> {
    Session::of(node)?;
    let mut names = node.names();
    match volume {
        Some(name) => {
            ensure!(names.contains(&name), "there is no volume named {name}");
            names = vec![name];
        }
        None if names.len() == 1 && to.is_some() => {}
        None => names.retain(|name| node.open_volume(name).is_ok()),
    }
    let mut lines = Vec::new();
    for name in &names {
        let successor = request(node, name, to.as_deref()).await?;
        let successor_name = node.failover.board.borrow().name_of(successor);
        let (began, owner) =
            (Instant::now(), || node.failover.board.borrow().owners.get(name).copied());
        let is_settled =
            |owner: Owner| owner.successor.is_none() && owner.service == Service::Serving;
        let awaited = || {
            let waits = !owner().is_some_and(is_settled) && began.elapsed() < WAIT_TIMEOUT;
            waits.then(|| format!("handing {name} over to {successor_name}"))
        };
        caller.wait(node, awaited).await?;
        ensure!(
            owner().is_some_and(|owner| is_settled(owner) && owner.relay == successor),
            "{successor_name} has not come to serve {name}; see `tercet status` and `tercet events` there"
        );
        lines.push(format!("{successor_name} serves {name}"));
    }
    Ok(if lines.is_empty() { "this relay serves no volume".into() } else { lines.join("\n") })
}

async fn request(node: &Node, name: &VolumeName, to: Option<&str>) -> Result<RunId> {
    for _ in 0..ATTEMPTS_MAX {
        ensure!(
            node.failover.board.borrow().can_read(name),
            "one of {name}'s keys in etcd cannot be read; the relay's log names it"
        );
        let owner = node.failover.board.borrow().owners.get(name).copied();
        let owner =
            owner.with_context(|| format!("no relay has {name} at the moment; try again"))?;
        let successor = choose(&node.failover.board.borrow(), owner.relay, to)?;
        let (changed, asked) = (node.next_change(), Owner { successor: Some(successor), ..owner });
        if successor == owner.relay
            || Session::of(node)?.set_owner(node, name, asked).await.context("etcd")?
        {
            return Ok(successor);
        }
        _ = tokio::time::timeout(Duration::from_millis(250), changed).await;
    }
    bail!("{name} keeps changing hands; try again")
}

fn choose(board: &Board, owner: RunId, to: Option<&str>) -> Result<RunId> {
    let Some(to) = to else {
        let others = board.loads().into_iter().filter(|&(_, relay)| relay != owner);
        let idlest = others.min_by_key(|&(load, _)| load).map(|(_, relay)| relay);
        return idlest.context("no other relay is connected to etcd");
    };
    let named: Vec<_> = board.relays.values().filter(|relay| relay.name == to).collect();
    match named[..] {
        [relay] => Ok(relay.run),
        [] => {
            let names: Vec<_> = board.relays.values().map(|relay| relay.name.as_str()).collect();
            bail!("no relay named {to:?} is connected to etcd; there are {}", names.join(", "))
        }
        _ => bail!(
            "several relays are named {to:?}; give each its own --name, or wait if one has just restarted"
        ),
    }
}
