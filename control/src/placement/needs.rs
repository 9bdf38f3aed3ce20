//! The next move that one volume needs, or why it has none.

use std::cmp::Reverse;
use std::fmt;

use super::{Fleet, Host, Need};
use crate::catalog::{Move, Purpose, Replica, VolumeRecord};
use crate::election::{Service, Snapshot};
use crate::status::ClusterView;
use crate::support::refusal::ErrorCode;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Obstacle {
    NotNeeded,
    Changing,
    NotServed,
    /// A good copy goes only while the others are current.
    Degraded,
    /// The hosts have all the moves that they may.
    Busy,
    NoRoom,
    /// Each host that has room has failed, the last with this cause.
    Failed(String),
}

impl Obstacle {
    /// `None` for one that passes by itself, so that a command may wait.
    pub(crate) fn code(&self) -> Option<ErrorCode> {
        match self {
            Self::NoRoom => Some(ErrorCode::NoRoom),
            Self::Failed(_) => Some(ErrorCode::ReplicaRefused),
            _ => None,
        }
    }
}

impl fmt::Display for Obstacle {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::NotNeeded => "needs no move",
            Self::Changing => "is being copied",
            Self::NotServed => "is not being served",
            Self::Degraded => "waits until its other members are current",
            Self::Busy => "waits for its turn",
            Self::NoRoom => "has no other host with room for a copy",
            Self::Failed(cause) => return write!(formatter, "could not be moved: {cause}"),
        })
    }
}

/// What the volume's relay last said of it, if that serves.
pub(super) fn view_of<'a>(
    snapshot: &'a Snapshot,
    record: &VolumeRecord,
) -> Option<&'a ClusterView> {
    snapshot.owner(record.id).filter(|owner| owner.service == Service::Serving)?.view.as_ref()
}

/// How many of the volume's copies are known to be good.
pub(super) fn good_copies(fleet: &Fleet, snapshot: &Snapshot, record: &VolumeRecord) -> usize {
    let is_up =
        |replica: &&Replica| fleet.number_with(replica).is_none_or(|it| fleet.hosts[it].is_up());
    let current = view_of(snapshot, record).map_or(0, |view| view.current_members);
    current.min(record.replicas.iter().filter(is_up).count())
}

/// Why the copies of this host must go.
pub(super) fn eviction_of(host: &Host, is_held: bool) -> Option<Purpose> {
    match () {
        () if host.is_leaving() && host.is_up() => Some(Purpose::Drain),
        () if host.is_leaving() || (host.is_lost() && !is_held) => Some(Purpose::Rebuild),
        () => None,
    }
}

/// `is_held` says that [`Fleet::hold`] has a reason.
pub(crate) fn next_move(
    fleet: &Fleet,
    snapshot: &Snapshot,
    record: &VolumeRecord,
    is_held: bool,
) -> Result<Move, Obstacle> {
    let wanted = record.copies.filter(|_| record.is_active()).ok_or(Obstacle::NotNeeded)?;
    if !record.is_at_rest() {
        return Err(Obstacle::Changing);
    }
    let all: Vec<_> = record.replicas.iter().filter_map(|it| fleet.number_with(it)).collect();
    let placed =
        record.replicas.iter().filter_map(|it| Some((it, fleet.number_of(it.host.as_ref()?)?)));
    let worst = placed.min_by_key(|&(_, number)| {
        let (host, neighbours) = (&fleet.hosts[number], fleet.neighbours(number, &all));
        let eviction = eviction_of(host, is_held);
        (eviction.is_none(), eviction, host.is_up(), Reverse(neighbours), host.room_bytes())
    });
    let eviction = worst.and_then(|(_, number)| eviction_of(&fleet.hosts[number], is_held));
    let count = record.replicas.len();
    let leaver = worst.filter(|_| count > wanted || eviction.is_some());
    if leaver.is_none() && count >= wanted {
        return Err(Obstacle::NotNeeded);
    }
    let view = view_of(snapshot, record).ok_or(Obstacle::NotServed)?;
    let from = leaver.map(|(replica, _)| replica.address.clone());
    let mut order = Move::new(eviction.unwrap_or(Purpose::Count), from, None);
    let failure = record.failed_move().map(|(failed, cause)| {
        order.failed_hosts.clone_from(&failed.failed_hosts);
        order.failed_hosts.extend(failed.target_host().map(Into::into));
        Obstacle::Failed(cause.into())
    });
    if count > wanted {
        let is_up = leaver.is_some_and(|(_, number)| fleet.hosts[number].is_up());
        if is_up && view.current_members < view.members {
            return Err(Obstacle::Degraded);
        }
        return failure.map_or(Ok(order), Err);
    }
    // This comes first because it is cheap, and holds for most volumes while a host is rebuilt.
    if all.iter().any(|&number| fleet.hosts[number].is_busy()) {
        return Err(Obstacle::Busy);
    }
    let staying: Vec<_> = all.into_iter().filter(|&it| Some(it) != leaver.map(|it| it.1)).collect();
    let is_new = |host: &Host| record.addresses().all(|used| *used != host.registration().address);
    let choose = |skipped: &[String]| {
        fleet.choose(Need::of(record), &staying, |it| is_new(it) && !skipped.contains(&it.name))
    };
    let target = match choose(&order.failed_hosts) {
        Some(number) => &fleet.hosts[number],
        None => return Err(failure.filter(|_| choose(&[]).is_some()).unwrap_or(Obstacle::NoRoom)),
    };
    if target.is_busy() {
        return Err(Obstacle::Busy);
    }
    order.to = Some(target.destination().ok_or(Obstacle::NoRoom)?);
    Ok(order)
}
