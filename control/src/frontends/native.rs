//! Native clients: which volume each may have, and the hand-over to its core.

use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::Value;
use tercet_engine::Command;
use tercet_fabric::{ConnectRequest, KeyLabel, Keyring, Listener, Secrets, VolumeKey};
use tercet_frontend::{View, ViewError, split_export_name};
use tercet_memory::Arena;
use tercet_native::{Admission, Hello, Moment, NATIVE_VERSION, SUCCESSOR_WAIT, Welcome};
use tercet_protocol::{Mode, Snapshot, SnapshotId, Snapshots, VolumeId, VolumeState};

use super::hold_clients_at_start;
use crate::config::VolumeName;
use crate::relay::{Applicant, ClientKind, ClientSlot, Credential, Denial, Relay, Term, WriterId};
use crate::support::refusal::{ErrorCode, Refusal};

/// How long a client waits here for a takeover to finish, which is sooner than it would try again.
const TAKEOVER_TIMEOUT: Duration = Duration::from_millis(300);

pub(crate) async fn listen(relay: Rc<Relay>, listener: Listener) -> Result<()> {
    hold_clients_at_start(&relay).await;
    let (runtime, keys) = (relay.runtime.clone(), Keys(relay.clone()));
    let welcome = async move |request, peer: &str| welcome(&relay, request, peer).await;
    runtime.take_peers(listener, keys, welcome).await
}

/// The cluster's secrets, and every volume's keys.
#[derive(Clone)]
struct Keys(Rc<Relay>);

impl Keyring for Keys {
    fn secrets(&self) -> Secrets {
        self.0.runtime.secrets()
    }

    fn key(&self, label: KeyLabel) -> Result<VolumeKey, String> {
        self.0.key(label)
    }
}

async fn welcome(relay: &Relay, request: ConnectRequest, peer: &str) -> Result<()> {
    let has_secret = !relay.runtime.secrets().current().is_empty();
    let shared = if has_secret { Credential::Secret } else { Credential::None };
    let credential = request.key().map_or(shared, Credential::Key);
    let applicant = Applicant { peer: peer.into(), address: peer.parse().ok(), credential };
    let refuse = async |request: ConnectRequest, label: Option<&VolumeName>, reason: String| {
        let (volume, who) = (label.map(VolumeName::as_str), relay.describe(&applicant));
        relay.runtime.log.record_refusal(volume, peer, &who, &reason);
        request.reject(&reason).await;
        Ok(())
    };
    let (label, hello) = match parse(relay, request.body(), request.key()) {
        Ok(parsed) => parsed,
        Err(error) => return refuse(request, None, format!("{error:#}")).await,
    };
    if let Err(reason) = relay.permission(&label, &applicant) {
        return refuse(request, Some(&label), reason).await;
    }
    if let Some(old) = hello.instead_of {
        let is_successor = || {
            let term = relay.term_of(&label).filter(|term| term.is_in(VolumeState::Serving));
            old.relay != relay.runtime.id
                && term.and_then(|term| term.reported(|it| it.epoch)) > Some(old.epoch)
        };
        if tokio::time::timeout(SUCCESSOR_WAIT, relay.runtime.until(is_successor)).await.is_err() {
            let later = Admission::Later(format!("this relay has not taken {label} over"));
            return Ok(request.answer(&serde_json::to_vec(&later)?).await?);
        }
    }
    let is_coming = || match relay.term_of(&label) {
        Some(term) => relay.has_etcd() && !term.has_served(),
        None => relay.is_elected(&label),
    };
    _ = tokio::time::timeout(TAKEOVER_TIMEOUT, relay.runtime.until(|| !is_coming())).await;
    if hello.describe {
        return match relay.open_term(&label) {
            Ok(term) => Ok(request.answer(&serde_json::to_vec(&term.describe())?).await?),
            Err(reason) => refuse(request, Some(&label), reason).await,
        };
    }
    if let Err(error) = check(relay, &label, &hello) {
        return refuse(request, Some(&label), format!("{error:#}")).await;
    }
    // The client is counted from here, since each handshake holds memory too.
    let Admitted { term, slot, view, welcome } =
        match admit(relay, &label, &hello, &applicant).await {
            Ok(admitted) => admitted,
            Err(Denial::Never(reason)) => return refuse(request, Some(&label), reason).await,
            Err(Denial::Later(reason)) => {
                request.answer(&serde_json::to_vec(&Admission::Later(reason.clone()))?).await?;
                // Clients ask a standby as a matter of course.
                ensure!(relay.open_term(&label).is_err(), reason);
                return Ok(());
            }
        };
    let (runtime, reply) = (&relay.runtime, serde_json::to_vec(&Admission::Welcome(welcome))?);
    let arena = Arena::for_client().context("allocating its buffers")?;
    let context = runtime.pools.context_of(&runtime.cores[term.core()], arena.region());
    let connection =
        request.accept(&reply, &context.with_zero_copy_pool(term.take_zero_copy_pool())).await?;
    let caller = hello.caller;
    slot.hand_over(|client| Command::AddNativeClient {
        relay: term.key,
        client,
        caller,
        view,
        connection,
        arena,
    })
    .await;
    Ok(())
}

/// Returns the request, and the label of the volume that it asks for.
fn parse(relay: &Relay, body: &[u8], key: Option<KeyLabel>) -> Result<(VolumeName, Hello)> {
    let request: Value = serde_json::from_slice(body).context("a malformed request")?;
    let version = request
        .get("native")
        .context("this is a relay's listener for clients, not a replica or a benchmark's server")?;
    ensure!(
        *version == NATIVE_VERSION,
        "wrong version: the client speaks native version {version}, the relay {NATIVE_VERSION}"
    );
    let hello: Hello = serde_json::from_value(request).context("a malformed request")?;
    if let Some(key) = key {
        // Its holder learns nothing of other volumes, not even whether they exist.
        let label = relay.label_of(VolumeId(key.volume)).context("the key's volume is deleted")?;
        let is_meant = match (hello.volume_id, &hello.volume) {
            (Some(id), _) => id.0 == key.volume,
            (None, name) => {
                name.as_ref().is_none_or(|name| split_export_name(name).0 == label.as_str())
            }
        };
        ensure!(is_meant, "the key is for another volume, {label}");
        return Ok((label, hello));
    }
    // A client that comes back knows its volume's id, which holds whatever has become of the name.
    if let Some(label) = hello.volume_id.and_then(|id| relay.label_of(id)) {
        return Ok((label, hello));
    }
    let name = match &hello.volume {
        None => relay
            .default_volume()
            .context("this relay has no default volume, so name one")?
            .as_str(),
        Some(name) => split_export_name(name).0,
    };
    let unknown = || anyhow!("this relay has no volume named {name:?}");
    let label = name.parse().map_err(|_| unknown())?;
    match relay.find(&label) {
        Err(error) if Refusal::of(&error).code == ErrorCode::Ambiguous => Err(error),
        Err(_) if !relay.has_label(&label) => Err(unknown()),
        _ => Ok((label, hello)),
    }
}

fn check(relay: &Relay, label: &VolumeName, hello: &Hello) -> Result<()> {
    if let Some((held, wanted)) = relay.find(label).ok().zip(hello.volume_id) {
        ensure!(
            held.id == wanted,
            "wrong volume: this relay's {label} is {}, but the client's is {wanted}",
            held.id
        );
    }
    let is_evicted = relay.term_of(label).is_some_and(|term| term.has_evicted(hello.caller.client));
    ensure!(!is_evicted, "an operator has evicted this client from {label}");
    Ok(())
}

struct Admitted {
    term: Rc<Term>,
    slot: ClientSlot,
    view: View,
    welcome: Welcome,
}

async fn admit(
    relay: &Relay,
    label: &VolumeName,
    hello: &Hello,
    applicant: &Applicant,
) -> Result<Admitted, Denial> {
    let not_now = |reason: String| {
        Denial::Later(format!("this relay does not serve {label} at present: {reason}"))
    };
    let term = relay.open_term(label).map_err(not_now)?;
    term.check_room().map_err(Denial::Later)?;
    let served = term.reported(|status| match status.state {
        VolumeState::Serving => Ok((status.size_bytes, status.epoch)),
        _ => Err(status.reason.clone().unwrap_or_default()),
    });
    let (volume_bytes, epoch) =
        served.unwrap_or_else(|| Err("it is starting".into())).map_err(not_now)?;
    let table = term.snapshot_table();
    let (view, snapshot) = choose_view(label, hello, &table)?;
    let writer = WriterId::native(hello.caller.client, hello.volume_id.is_some());
    let admitted = term.admit(applicant, view.restricted(hello.read_only), writer).await?;
    let (kind, view) = (ClientKind::Native(hello.caller.client), admitted.view);
    let slot = term.add_client(kind, admitted).map_err(Denial::Later)?;
    let welcome = Welcome {
        relay: relay.has_etcd().then_some(relay.runtime.id),
        volume: snapshot_name(hello).map_or(label.to_string(), |name| format!("{label}/{name}")),
        volume_id: term.id,
        snapshot,
        rollbacks: Some(table.rollbacks),
        read_only: view.is_read_only(),
        size_bytes: view.size_bytes(volume_bytes),
        epoch,
    };
    Ok(Admitted { term, slot, view, welcome })
}

fn snapshot_name(hello: &Hello) -> Option<&str> {
    split_export_name(hello.volume.as_deref()?).1
}

/// A client that comes back gets what it had before, or an error, but never other bytes.
fn choose_view(
    label: &VolumeName,
    hello: &Hello,
    snapshots: &Snapshots,
) -> Result<(View, Option<Moment>), Denial> {
    let moment_of = |&Snapshot { id, created_ns, .. }: &Snapshot| Moment { id, created_ns };
    let (name, is_back) = (snapshot_name(hello), hello.volume_id.is_some());
    if let Some(moment) = hello.snapshot.filter(|_| is_back) {
        // No snapshot has this id. So the client's reads fail, where a refusal would keep them waiting.
        let deleted = View::Snapshot { id: SnapshotId(0), size_bytes: u64::MAX };
        let found = snapshots.get(moment.id).filter(|found| moment_of(found) == moment);
        return Ok((found.map_or(deleted, View::from), Some(moment)));
    } else if is_back && name.is_some() {
        return Err(Denial::Never("the client does not say which snapshot it had".into()));
    } else if is_back && matches!(snapshots.mode, Mode::Receiving { .. }) {
        return Err(Denial::Never(format!(
            "{label} is filled from elsewhere now, and no longer holds what the client had"
        )));
    } else if is_back && hello.rollbacks.is_some_and(|seen| seen < snapshots.rollbacks) {
        return Err(Denial::Never(format!(
            "{label} has been rolled back, and no longer holds what the client had"
        )));
    }
    match View::choose(snapshots, name) {
        Ok(view) => Ok((view, view.snapshot().and_then(|id| snapshots.get(id)).map(moment_of))),
        Err(cause @ ViewError::NoSnapshot(_)) => Err(Denial::Never(format!("{label}: {cause}"))),
        Err(cause) => Err(Denial::Later(format!("{label}: {cause}"))),
    }
}
