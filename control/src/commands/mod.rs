//! The commands that a running process takes, and the socket that they come through.

mod reload;
mod server;

use std::rc::Rc;

use anyhow::Result;
use serde_json::{Value, to_value};

use crate::admin::{AccessAction, Granted, MirrorAction, Request, SnapshotAction, VolumeChange};
use crate::config::VolumeName;
use crate::log::events::Entry;
use crate::log::on_behalf_of;
use crate::observe::Parts;
use crate::runtime::Caller;
use crate::status::ClientStatus;
use crate::support::list;
use crate::support::refusal::{ErrorCode, Refusal, refusal, require};
pub(crate) use server::{bind, listen};

/// An answer through etcd must fit one of its values.
const PASSED_RANGES_MAX: usize = 1000;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Source {
    Socket,
    /// Another relay has passed the command on, so it goes no further.
    Relay,
}

/// Answers the commands that other relays pass to this one.
pub(crate) async fn take_passed(parts: Parts) -> Result<()> {
    let relay = Rc::clone(&parts.relay);
    let answer = async move |request: Value, caller: &Caller| {
        carry_out(&parts, request, caller, Source::Relay).await
    };
    relay.take_passed_commands(answer).await
}

pub(crate) async fn carry_out(
    parts: &Parts,
    request: Value,
    caller: &Caller,
    source: Source,
) -> Result<Value> {
    let Parts { runtime, relay, .. } = parts;
    let mut request: Request = serde_json::from_value(request).map_err(|cause| {
        refusal!(InvalidArgument, "the process does not know this request: {cause}")
    })?;
    require!(
        runtime.config.is_relay() || matches!(request, Request::Reload),
        NotARelay,
        "this process relays no volume; give the relay's --dir"
    );
    require!(runtime.is_listening(), NotRunning, "the process is starting or stopping");
    if let Request::Grant { volume, wanted } = request {
        require!(source == Source::Socket, Unauthorized, "a key never goes through etcd");
        let label = choose(parts, volume)?;
        let (grant, granted) = relay.draft_grant(caller, &label, wanted)?;
        let id = hex::encode(grant.id);
        let is_repeat = relay.find(&label)?.grants.iter().any(|known| known.id == grant.id);
        let change = VolumeChange::Access(AccessAction::Add { grant, is_repeat });
        let add = to_value(Request::Change { volume: Some(label), change })?;
        let message =
            serde_json::from_value(Box::pin(carry_out(parts, add, caller, source)).await?)?;
        return Ok(to_value(Granted { message, id, ..granted })?);
    }
    let subject = match &mut request {
        Request::Delete { volume, .. } => Some(volume.clone()),
        Request::Clone { from, .. } => Some(from.volume.clone()),
        Request::Change { volume, .. } => {
            Some(volume.insert(choose(parts, volume.clone())?).clone())
        }
        _ => None,
    };
    if let Some(owner) =
        subject.and_then(|label| relay.other_owner(&label)).filter(|_| source == Source::Socket)
    {
        return relay.pass_on(owner, to_value(request)?, caller).await;
    }
    let Some((command, volume)) = request.as_change() else {
        return carry_out_here(parts, request, caller, source).await;
    };
    let volume = volume.map(ToString::to_string);
    let work = Box::pin(carry_out_here(parts, request, caller, source));
    let (answer, has_event) = on_behalf_of(caller.who(), work).await;
    // The events of some changes come from the tasks that they set off, which know of no caller.
    let outcome = match answer.as_ref().map_err(Refusal::of) {
        Ok(Value::String(sentence)) => Some(format!("{command}: {sentence}")),
        Ok(_) => Some(command.into()),
        Err(Refusal { code: ErrorCode::Interrupted, message }) => {
            Some(format!("{command}: {message}"))
        }
        Err(_) => None,
    };
    if let Some(cause) = outcome.filter(|_| !has_event) {
        let (cause, by) = (Some(cause), Some(caller.who().into()));
        runtime.log.record(Entry {
            volume,
            event: "command".into(),
            cause,
            by,
            ..Entry::default()
        });
    }
    answer
}

async fn carry_out_here(
    parts: &Parts,
    request: Request,
    caller: &Caller,
    source: Source,
) -> Result<Value> {
    let relay = &parts.relay;
    let sentence = match request {
        Request::Grant { .. } => unreachable!("it has become a change of its volume"),
        Request::Reload => reload::reload(parts).await,
        Request::Create { size, wanted } => {
            relay.create(caller, wanted.config(size), size, (wanted.copies, wanted.thick)).await
        }
        Request::Clone { from, size, wanted } => {
            Box::pin(relay.create_clone(caller, &from, size, &wanted)).await
        }
        Request::Import { file, must_copy, wanted } => {
            Box::pin(relay.import(caller, file, must_copy, wanted)).await
        }
        Request::Delete { volume, force, id } => {
            if let Some((id, found)) = id.zip(relay.find(&volume).ok()) {
                let is_meant = found.id.to_string() == id;
                require!(
                    is_meant,
                    NoSuchVolume,
                    "{volume} is another volume than {id} now, and stays"
                );
            }
            let check_hosts = || match parts.nvme.clients_of(&volume).first() {
                Some(host) => Err(refusal!(
                    InUse,
                    "{volume} has clients connected, such as the NVMe host at {}; detach them first, or run `tercet client evict`",
                    host.address
                )),
                None => Ok(()),
            };
            relay.delete(&volume, force, check_hosts).await
        }
        Request::ListHosts => return Ok(to_value(relay.list_hosts()?)?),
        Request::Host { host, change } => relay.change_host(caller, &host, change).await,
        Request::Rebalance { copies, relays, dry_run } => {
            relay.rebalance(caller, (copies, relays), dry_run).await
        }
        Request::Handover { volume, to } => relay.hand_over(caller, volume, to).await,
        Request::Change { volume, change } => {
            return self::change(parts, &choose(parts, volume)?, change, caller, source).await;
        }
    };
    sentence.map(Value::String)
}

async fn change(
    parts: &Parts,
    label: &VolumeName,
    change: VolumeChange,
    caller: &Caller,
    source: Source,
) -> Result<Value> {
    let (relay, term) = (&parts.relay, || parts.relay.served_term(label));
    let sentence = match change {
        VolumeChange::Set(change) => {
            relay.set(caller, label, &change, || !parts.nvme.clients_of(label).is_empty()).await
        }
        VolumeChange::AcceptLoss { dry_run } => relay.accept_loss(&*term()?, dry_run).await,
        VolumeChange::Grow(size) => {
            let term = term()?;
            term.check_may_grow()?;
            relay.grow(caller, &term, size).await
        }
        VolumeChange::Members { add, remove } => {
            relay.change_members(caller, &term()?, add, remove).await
        }
        VolumeChange::Verify { repair, rate } => {
            let mut report = term()?.verify(caller, repair, rate).await?;
            if source == Source::Relay {
                report.ranges.truncate(PASSED_RANGES_MAX);
            }
            return Ok(to_value(report)?);
        }
        VolumeChange::Mirror(action) => match action {
            MirrorAction::Add(wanted) => Box::pin(relay.add_mirror(&*term()?, wanted)).await,
            MirrorAction::Status => {
                return Ok(to_value(relay.mirror_status(&*relay.find(label)?))?);
            }
            MirrorAction::Sync => term()?.sync_mirror(caller).await,
            MirrorAction::Promote => relay.promote(caller, &*term()?).await,
            MirrorAction::Remove => relay.remove_mirror(&*term()?).await,
        },
        VolumeChange::Snapshot(name, action) => {
            if matches!(action, SnapshotAction::Delete { .. }) {
                relay.check_no_clone_needs(term()?.id, Some(name.as_str()))?;
            }
            term()?.act_on_snapshot(caller, &name, action, || parts.nvme.clients_of(label)).await
        }
        VolumeChange::Access(action) => match action {
            AccessAction::Add { grant, is_repeat } => {
                relay.add_grant(label, grant, is_repeat).await
            }
            AccessAction::List => return Ok(to_value(relay.access_status(label)?)?),
            AccessAction::Revoke { name, id } => relay.revoke(label, &name, id).await,
            AccessAction::Confirm => relay.confirm_access(label).await,
        },
        VolumeChange::ClearReservation { generation } => {
            Box::pin(term()?.clear_reservations(generation)).await
        }
        VolumeChange::ListSnapshots => return Ok(to_value(term()?.list_snapshots().await?)?),
        VolumeChange::ListClients => {
            term()?;
            let own = relay.volume_status(label).into_iter().flat_map(|status| status.clients);
            return Ok(to_value(own.chain(parts.nvme.clients_of(label)).collect::<Vec<_>>())?);
        }
        VolumeChange::Evict(wanted) => {
            let is_meant = |client: &ClientStatus| client.id == wanted || client.address == wanted;
            let mut closed = term()?.evict(is_meant).await?;
            closed.extend(parts.nvme.evict(label, is_meant));
            require!(
                !closed.is_empty(),
                NoSuchClient,
                "{label} has no client with the id or address {wanted:?}; see `tercet client list`"
            );
            let closed =
                list(closed.iter().map(|client| format!("{} at {}", client.id, client.address)));
            relay.record_event(label, "evicted", Some(closed.clone()));
            Ok(format!("{label}: evicted {closed}"))
        }
    };
    sentence.map(Value::String)
}

/// The volume that a command means.
fn choose(parts: &Parts, named: Option<VolumeName>) -> Result<VolumeName> {
    if let Some(label) = named {
        return Ok(label);
    }
    match &parts.relay.labels()[..] {
        [only] => Ok(only.clone()),
        [] => Err(ErrorCode::NoSuchVolume
            .with("this process relays no volume; see `tercet volume create`")),
        all => Err(refusal!(
            Ambiguous,
            "this process relays {} volumes; name one with --volume",
            all.len()
        )),
    }
}
