//! `tercet handover`: asks a volume's relay, through etcd, to finish and pass it on.

use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::{StreamExt, stream};
use tercet_protocol::{RunId, VolumeId};

use super::Etcd;
use crate::config::VolumeName;
use crate::election::{Owner, Service, Snapshot};
use crate::relay::Relay;
use crate::runtime::Caller;
use crate::support::list;
use crate::support::refusal::{refusal, require};

const ATTEMPTS_MAX: usize = 20;
/// With more, each volume's clients would wait for the recoveries of all the others.
const AT_ONCE: usize = 64;
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(60);

impl Relay {
    pub(crate) async fn hand_over(
        &self,
        caller: &Caller,
        volume: Option<VolumeName>,
        to: Option<String>,
    ) -> Result<String> {
        let etcd = self.etcd.as_ref().ok_or_else(|| {
            refusal!(
                EtcdUnavailable,
                "this relay has no etcd; start the other one with --takeover instead"
            )
        })?;
        etcd.check_connected()?;
        let mut labels = self.labels();
        match volume {
            Some(label) => labels = vec![label],
            None if labels.len() == 1 && to.is_some() => {}
            None => labels.retain(|label| self.open_term(label).is_ok()),
        }
        let (mut loads, mut handovers) = (etcd.snapshot.borrow().loads(), Vec::new());
        for label in &labels {
            let (id, snapshot) = (self.find(label)?.id, etcd.snapshot.borrow());
            let owner = owner_of(&snapshot, label, id)?.relay;
            handovers.push((id, choose(&snapshot, &mut loads, owner, to.as_deref())?));
        }
        self.hand_over_to(caller, handovers.clone()).await?;
        let snapshot = etcd.snapshot.borrow();
        let line = |(label, (_, to)): (_, &(_, RunId))| {
            format!("{} serves {label}", snapshot.name_of(*to))
        };
        let lines: Vec<_> = labels.iter().zip(&handovers).map(line).collect();
        Ok(if lines.is_empty() { "this relay serves no volume".into() } else { lines.join("\n") })
    }

    /// Hands each volume to its relay, many at a time. One that fails does not stop the others.
    pub(in crate::relay) async fn hand_over_to(
        &self,
        caller: &Caller,
        handovers: Vec<(VolumeId, RunId)>,
    ) -> Result<()> {
        let Some(etcd) = &self.etcd else { return Ok(()) };
        let each = stream::iter(handovers).take_while(|_| std::future::ready(!caller.is_gone()));
        let each = each.map(|(id, successor)| hand_over_one(self, etcd, caller, id, successor));
        each.buffer_unordered(AT_ONCE).collect::<Vec<_>>().await.into_iter().collect()
    }
}

async fn hand_over_one(
    relay: &Relay,
    etcd: &Etcd,
    caller: &Caller,
    id: VolumeId,
    successor: RunId,
) -> Result<()> {
    // It may have been deleted while it waited for its turn.
    let Some(label) = relay.label_of(id) else { return Ok(()) };
    request(relay, etcd, &label, id, successor).await?;
    let (successor_name, began) = (etcd.snapshot.borrow().name_of(successor), Instant::now());
    let server = || {
        let snapshot = etcd.snapshot.borrow();
        snapshot
            .owner(id)
            .filter(|owner| owner.successor.is_none() && owner.service == Service::Serving)
            .map(|owner| owner.relay)
    };
    let awaited = || {
        (server().is_none() && began.elapsed() < HANDOVER_TIMEOUT)
            .then(|| format!("handing {label} over to {successor_name}"))
    };
    caller.wait(&relay.runtime, awaited).await?;
    require!(
        server() == Some(successor),
        NotServing,
        "{successor_name} has not come to serve {label}; see `tercet status` and `tercet events` there"
    );
    Ok(())
}

fn owner_of<'a>(snapshot: &'a Snapshot, label: &VolumeName, id: VolumeId) -> Result<&'a Owner> {
    require!(
        snapshot.can_read(id),
        StorageFailed,
        "one of {label}'s keys in etcd cannot be read; the relay's log names it"
    );
    snapshot
        .owner(id)
        .ok_or_else(|| refusal!(NotServing, "no relay has {label} at the moment; try again"))
}

async fn request(
    relay: &Relay,
    etcd: &Etcd,
    label: &VolumeName,
    id: VolumeId,
    successor: RunId,
) -> Result<()> {
    for _ in 0..ATTEMPTS_MAX {
        let request = {
            let snapshot = etcd.snapshot.borrow();
            let owner = owner_of(&snapshot, label, id)?;
            if successor == owner.relay {
                return Ok(());
            }
            snapshot.set_owner(id, Some(Owner { successor: Some(successor), ..owner.clone() }))
        };
        if etcd.commit(relay, request).await? {
            return Ok(());
        }
    }
    Err(refusal!(Conflict, "{label} keeps changing hands; try again"))
}

/// The relay named `to`, or else the idlest other one, whose load then counts the volume.
fn choose(
    snapshot: &Snapshot,
    loads: &mut [(usize, RunId)],
    owner: RunId,
    to: Option<&str>,
) -> Result<RunId> {
    let Some(to) = to else {
        let others = loads.iter_mut().filter(|(_, relay)| *relay != owner);
        let (load, idlest) = others
            .min_by_key(|(load, _)| *load)
            .ok_or_else(|| refusal!(NoSuchRelay, "no other relay is connected to etcd"))?;
        *load += 1;
        return Ok(*idlest);
    };
    let named: Vec<_> = snapshot.relays().filter(|(_, relay)| relay.name == to).collect();
    match named[..] {
        [(run, _)] => Ok(run),
        [] => {
            let names = list(snapshot.relays().map(|(_, relay)| &relay.name));
            Err(refusal!(
                NoSuchRelay,
                "no relay named {to:?} is connected to etcd; there are {names}"
            ))
        }
        _ => Err(refusal!(
            Ambiguous,
            "several relays are named {to:?}; give each its own --name, or wait if one has just restarted"
        )),
    }
}
