//! Creates a volume on hosts that the cluster chooses, and keeps each host within its limit.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use futures_util::StreamExt;
use tercet_protocol::ClusterId;

use super::{Fleet, Need, check_disk};
use crate::catalog::{self, Catalog, Environment, Layout, Origin, VolumeRecord};
use crate::config::{Size, VolumeConfig, VolumeName};
use crate::election::Snapshot;
use crate::rpc::survey;
use crate::support::refusal::{ErrorCode, Refusal, refusal, require};

const ATTEMPTS_MAX: usize = 32;
/// A host takes a moment to say that it has deleted a copy, so a refusal waits this often for that.
const WAITS_FOR_ROOM: usize = 10;
const WAIT: Duration = Duration::from_millis(200);
const OBJECTIONS_SHOWN_MAX: usize = 8;

/// What placing a volume needs from its relay.
pub(crate) trait Site: Environment {
    fn fleet(&self) -> Fleet;

    async fn pause(&self, time: Duration);
}

/// Refuses a change that would take a host beyond its limit. It counts each earlier creation and
/// growth, since etcd takes such a change only from a relay that has seen those.
pub(crate) fn admit(
    snapshot: &Snapshot,
    catalog: &Catalog,
    old: Option<&VolumeRecord>,
    new: Option<&VolumeRecord>,
) -> Result<()> {
    let Some((record, more_bytes @ 1..)) = new.map(|new| (new, new.promise_beyond(old))) else {
        return Ok(());
    };
    let fleet = Fleet::new(snapshot, catalog);
    let names = record.replicas.iter().filter_map(|replica| replica.host.as_ref());
    for host in names.filter_map(|name| fleet.number_of(name)).map(|it| &fleet.hosts[it]) {
        require!(
            more_bytes <= host.room_bytes() || host.is_leaving() || host.is_lost(),
            NoRoom,
            "{} needs {} more on the host {}, which has promised {} of the {} that its overcommit \
             limit allows",
            record.name,
            Size(more_bytes),
            host.name,
            Size(host.space.promised_bytes),
            Size(host.space.limit_bytes)
        );
    }
    Ok(())
}

/// Chooses the hosts and enters the volume into the catalogue. [`catalog::finish_creation`] does the
/// rest.
pub(crate) async fn create(
    site: &impl Site,
    config: &VolumeConfig,
    (copies, need): (usize, Need),
    creating: impl Fn(&mut VolumeRecord),
) -> Result<VolumeRecord> {
    let (name, mut failures, mut waits) = (&config.name, BTreeMap::new(), 0);
    for _ in 0..ATTEMPTS_MAX {
        let fleet = site.fleet();
        let mut chosen = Vec::new();
        while chosen.len() < copies
            && let Some(number) = fleet.choose(need, &chosen, |it| !failures.contains_key(&it.name))
        {
            chosen.push(number);
        }
        if chosen.len() < copies {
            let may_lag = fleet.hosts.iter().any(|it| it.space.promised_bytes > it.member_bytes);
            waits += 1;
            if !may_lag || waits > WAITS_FOR_ROOM {
                return Err(explain(&fleet, name, (copies, need), &failures));
            }
            site.pause(WAIT).await;
            continue;
        }
        let hosts: Vec<_> = chosen.iter().map(|&number| &fleet.hosts[number]).collect();
        let answers = survey(&hosts, |host| async {
            let to = host.destination().expect("a host that is up has a disk");
            check_disk(site, name, &to, need.bytes * u64::from(need.is_thick)).await?;
            let held = catalog::probe_for_creation(site, &to.address, name).await?.copy;
            require!(
                held.is_none(),
                ReplicaOccupied,
                "it holds a volume named {name} that the catalogue does not have. To serve that, list \
                 it as a [[volume]]; to be rid of it, stop that host and remove its files"
            );
            Ok(())
        });
        let known = failures.len();
        for (host, answer) in answers.collect::<Vec<_>>().await {
            match answer {
                // It may be all that is left of a volume that etcd has lost.
                Err(error) if Refusal::of(&error).code == ErrorCode::ReplicaOccupied => {
                    return Err(
                        error.context(format!("{name} is not created, because of {}", host.name))
                    );
                }
                Err(error) => _ = failures.insert(host.name.clone(), Refusal::of(&error)),
                Ok(()) => {}
            }
        }
        if failures.len() > known {
            continue;
        }
        let theirs = fleet.hosts.iter().find_map(|host| host.registration().cluster);
        site.adopt_cluster(theirs.map_or_else(|| site.random_id().map(ClusterId), Ok)?).await?;
        let replicas = hosts.iter().map(|host| host.registration().address.clone()).collect();
        let layout = Layout {
            hosts: hosts.iter().map(|host| host.name.clone()).collect(),
            is_thick: need.is_thick,
        };
        let (config, size) = (VolumeConfig { replicas, ..config.clone() }, Size(need.bytes));
        match catalog::enter(site, &config, size, Origin::Command, layout, &creating).await {
            // Another relay has used the room.
            Err(error) if Refusal::of(&error).code == ErrorCode::NoRoom => {}
            entered => return entered,
        }
    }
    Err(refusal!(
        Conflict,
        "the hosts keep changing or failing; see `tercet host list`, and try again"
    ))
}

fn explain(
    fleet: &Fleet,
    name: &VolumeName,
    (copies, need): (usize, Need),
    failures: &BTreeMap<String, Refusal>,
) -> anyhow::Error {
    let hosts: Vec<_> = fleet.hosts.iter().filter(|host| !host.record.is_removed).collect();
    let objections = hosts.iter().filter_map(|host| match failures.get(&host.name) {
        Some(failure) => Some(format!("; {}: {failure}", host.name)),
        None => Some(format!("; {} {}", host.name, host.objection(need)?)),
    });
    let objections: Vec<_> = objections.collect();
    let (able, size) = (hosts.len() - objections.len(), Size(need.bytes));
    let mut text = format!(
        "{name} needs {copies} hosts with room for {size}, and {able} of the {} registered have it",
        hosts.len()
    );
    text.extend(objections.into_iter().take(OBJECTIONS_SHOWN_MAX));
    if hosts.len() < copies {
        text += "; start more with `tercet replica --etcd`, or give fewer --copies";
    }
    let is_decisive = able + failures.len() >= copies;
    let failure = failures.values().next().filter(|_| is_decisive);
    failure.map_or(ErrorCode::NoRoom, |failure| failure.code).with(text)
}
