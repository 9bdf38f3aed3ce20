//! The far end of a mirror: takes the connections of senders, and stores what they send.

use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use tercet_fabric::{ConnectRequest, Listener};
use tercet_protocol::{Mode, VolumeId};

use super::frame::{Hello, Holdings, MOMENTS_MAX, Message, VERSION};
use super::link::{Link, unexpected};
use super::receiver::{Receiver, begin_if_new};
use super::sender::{check_size, common, delete_unneeded};
use super::{Turn, creation_of, mirror_snapshots, pairing};
use crate::catalog::{self, Moment, UpstreamKind};
use crate::config::{Size, SnapshotName, VolumeName};
use crate::log::on_behalf_of;
use crate::relay::{Relay, Term};
use crate::runtime::{Caller, refuse_peer};
use crate::support::refusal::{ErrorCode, Refusal, refusal, require};

/// `has_clients` tells of a volume's clients that its term does not know.
pub(crate) async fn listen_for_mirrors(
    relay: Rc<Relay>,
    listener: Listener,
    has_clients: impl Fn(&VolumeName) -> bool + Clone + 'static,
) -> Result<()> {
    let runtime = relay.runtime.clone();
    let welcome =
        async move |request, peer: &str| welcome(&relay, request, peer, &has_clients).await;
    let owner = runtime.clone();
    runtime.take_peers(listener, move || owner.mirror_secrets(), welcome).await
}

fn check_hello(body: &[u8]) -> Result<()> {
    let Hello { mirror } =
        serde_json::from_slice(body).ok().context("this is a relay's listener for mirrors")?;
    ensure!(
        mirror == VERSION,
        "wrong version: the sender speaks mirror version {mirror}, this relay {VERSION}"
    );
    Ok(())
}

async fn welcome(
    relay: &Rc<Relay>,
    request: ConnectRequest,
    peer: &str,
    has_clients: &impl Fn(&VolumeName) -> bool,
) -> Result<()> {
    if let Err(error) = check_hello(request.body()) {
        return refuse_peer(request, error).await;
    }
    relay.runtime.log.record_login(None, peer, peer, "the listener for mirrors");
    let link = Link::new(request.accept_tcp_stream().await?);
    let answer = async {
        match link.receive().await? {
            Message::Pair(wanted) => {
                Ok(Message::Paired { target: pairing::pair(relay, wanted, has_clients).await? })
            }
            Message::Open { source, target } => {
                open(relay, &link, source, target).await.map(|()| Message::Stored)
            }
            _ => Err(unexpected()),
        }
    };
    let who = format!("the mirror at {peer}");
    let last = link.during(async {
        let (answer, _) = on_behalf_of(&who, Box::pin(answer)).await;
        let last = answer.unwrap_or_else(|error| Message::Refused(Refusal::of(&error)));
        _ = link.send(&last).await;
        last
    });
    if let Message::Refused(refusal) = last.await {
        let log = &relay.runtime.log;
        match refusal.code {
            // Senders ask a standby as a matter of course.
            ErrorCode::NotServing => {}
            ErrorCode::Unauthorized => log.record_refusal(None, peer, &who, &refusal.message),
            _ => log.warn(format!("the mirror from {peer}: {refusal}")),
        }
    }
    link.close().await;
    Ok(())
}

/// Returns whether the sender may start without a common snapshot.
fn check_sender(term: &Term, source: VolumeId) -> Result<bool> {
    let (record, table) = (term.record(), term.served_snapshots()?);
    let is_receiving = table.is_unused() || matches!(table.mode, Mode::Receiving { .. });
    match record.upstream.as_ref().filter(|it| it.id == source && is_receiving).map(|it| &it.kind) {
        Some(&UpstreamKind::Mirror { may_send_all, .. }) => Ok(may_send_all),
        _ => Err(refusal!(
            Conflict,
            "{} has been promoted, or is no longer this volume's mirror; run `tercet mirror add` \
             there to mirror it back, or `tercet mirror remove` here",
            term.name
        )),
    }
}

async fn open(relay: &Rc<Relay>, link: &Link, source: VolumeId, target: VolumeId) -> Result<()> {
    relay.check_catalogue_is_known()?;
    let label = relay.label_of(target).ok_or_else(|| {
        refusal!(
            NoSuchVolume,
            "the far volume has been deleted; `tercet mirror add` makes a new one"
        )
    })?;
    let term = relay.served_term(&label)?;
    // A sender that is refused must not end another's transfer, or a promotion.
    check_sender(&term, source)?;
    let turn = term.transfers.take_turn().await?;
    link.count_in(&term.transfers.link_bytes);
    let received = receive((relay, &term), link, source, &turn).await;
    term.transfers.note_outcome(&received);
    received
}

async fn receive(
    volume @ (relay, term): (&Rc<Relay>, &Rc<Term>),
    link: &Link,
    source: VolumeId,
    turn: &Turn<'_>,
) -> Result<()> {
    let may_send_all = check_sender(term, source)?;
    begin_if_new(term).await?;
    let (record, table) = (term.record(), term.served_snapshots()?);
    let checkpoint = record.upstream.as_ref().and_then(|upstream| upstream.checkpoint.as_ref());
    let own_bytes = term.identity().size_bytes;
    link.send(&Message::Holds(Holdings {
        size_bytes: own_bytes,
        snapshots: mirror_snapshots(&table).rev().take(MOMENTS_MAX).map(Moment::of).collect(),
        partial: checkpoint.filter(|it| it.offset > 0).map(|it| it.snapshot.clone()),
        may_send_all,
    }))
    .await?;
    let Message::Begin { base, snapshot, size_bytes, is_restricted } =
        turn.unless_wanted(link.receive()).await?
    else {
        return Err(unexpected());
    };
    snapshot.name.parse::<SnapshotName>().map_err(ErrorCode::InvalidArgument.wrap())?;
    let own_base = common(&table, base.as_slice());
    require!(
        own_base.is_some() || (base.is_none() && may_send_all),
        NoSuchSnapshot,
        "{} lacks the snapshot that the difference starts from",
        term.name
    );
    check_size(own_bytes, size_bytes)?;
    if is_restricted {
        relay.restrict(term).await?;
    }
    if size_bytes > own_bytes {
        relay.grow(&Caller::default(), term, Size(size_bytes)).await?;
    }
    let mut receiver = Receiver::begin(volume, base, snapshot.clone(), size_bytes).await?;
    if receiver.offset() == 0 {
        receiver.reset(own_base, turn).await?;
    }
    link.send(&Message::From { offset: receiver.offset() }).await?;
    let mut changed_bytes = 0;
    while !receiver.is_whole() {
        match turn.unless_wanted(link.receive()).await {
            Ok(Message::Batch(batch)) => {
                receiver.write(&batch).await?;
                changed_bytes += batch.changed_bytes();
            }
            Ok(_) => return Err(unexpected()),
            Err(error) => return receiver.save().await.and(Err(error)),
        }
    }
    receiver.finish(creation_of(&snapshot)).await?;
    term.transfers.last_bytes.set(Some((changed_bytes, link.bytes())));
    delete_unneeded(relay, term, |other| Moment::of(other) != snapshot).await?;
    catalog::update(relay, term.id, |record| {
        if let Some(UpstreamKind::Mirror { may_send_all, .. }) =
            record.upstream.as_mut().map(|upstream| &mut upstream.kind)
        {
            *may_send_all = false;
        }
        Ok(())
    })
    .await
}
