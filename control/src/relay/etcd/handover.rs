//! `tercet handover`: asks a volume's relay, through etcd, to finish and pass it on.

use std::time::{Duration, Instant};

use anyhow::Result;
use tercet_protocol::{RunId, VolumeId};

use super::Etcd;
use crate::config::VolumeName;
use crate::election::{Owner, Service, Snapshot};
use crate::relay::Relay;
use crate::runtime::Caller;
use crate::support::list;
use crate::support::refusal::{refusal, require};

const ATTEMPTS_MAX: usize = 20;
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
        let mut lines = Vec::new();
        for label in &labels {
            let id = self.find(label)?.id;
            let successor = request(self, etcd, label, id, to.as_deref()).await?;
            let (successor_name, began) =
                (etcd.snapshot.borrow().name_of(successor), Instant::now());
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
            caller.wait(&self.runtime, awaited).await?;
            require!(
                server() == Some(successor),
                NotServing,
                "{successor_name} has not come to serve {label}; see `tercet status` and `tercet events` there"
            );
            lines.push(format!("{successor_name} serves {label}"));
        }
        Ok(if lines.is_empty() { "this relay serves no volume".into() } else { lines.join("\n") })
    }
}

async fn request(
    relay: &Relay,
    etcd: &Etcd,
    label: &VolumeName,
    id: VolumeId,
    to: Option<&str>,
) -> Result<RunId> {
    for _ in 0..ATTEMPTS_MAX {
        let (successor, request) = {
            let snapshot = etcd.snapshot.borrow();
            require!(
                snapshot.can_read(id),
                StorageFailed,
                "one of {label}'s keys in etcd cannot be read; the relay's log names it"
            );
            let owner = snapshot.owner(id).ok_or_else(|| {
                refusal!(NotServing, "no relay has {label} at the moment; try again")
            })?;
            let successor = choose(&snapshot, owner.relay, to)?;
            if successor == owner.relay {
                return Ok(successor);
            }
            (
                successor,
                snapshot.set_owner(id, Some(Owner { successor: Some(successor), ..owner.clone() })),
            )
        };
        if etcd.commit(relay, request).await? {
            return Ok(successor);
        }
    }
    Err(refusal!(Conflict, "{label} keeps changing hands; try again"))
}

fn choose(snapshot: &Snapshot, owner: RunId, to: Option<&str>) -> Result<RunId> {
    let Some(to) = to else {
        let others = snapshot.loads().into_iter().filter(|&(_, relay)| relay != owner);
        let idlest = others.min_by_key(|&(load, _)| load).map(|(_, relay)| relay);
        return idlest.ok_or_else(|| refusal!(NoSuchRelay, "no other relay is connected to etcd"));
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
