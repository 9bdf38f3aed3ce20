//! Adds, replaces and removes a volume's members.

use anyhow::Result;
use axum::Json;
use axum::extract::Path;
use serde::Deserialize;
use utoipa::{IntoParams, ToSchema};

use super::change::{Answer, Change, Outcome};
use super::values::{Address, Volume, parse};
use crate::admin::{ErrorCode, Member, Refusal, VolumeChange};
use crate::api::control::Command;
use crate::api::failure::Failure;
use crate::config::{ReplicaAddress, VolumeName};
use crate::observe::Parts;
use crate::status::{ReplicaState, ReplicaStatus, VolumeState};

fn member(text: &str) -> Result<Member> {
    Ok(if text.contains(':') { Member::At(parse(text)?) } else { Member::Id(text.into()) })
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct NewMember {
    address: Address,
    /// The address or id of a member that is then to be removed. For a new disk, it is `address`.
    replaces: Option<String>,
}

/// Copies a volume to a replica and makes that a member, perhaps in place of another.
///
/// If a current member is at that address, and the one that it replaces is gone, that is a success
/// too.
#[utoipa::path(post, path = "/v1/volumes/{volume}/members", tag = "members", params(Volume),
    request_body = NewMember, responses(Outcome),
)]
pub(super) async fn add_member(
    change: Change,
    Volume { volume }: Volume,
    Json(NewMember { address, replaces }): Json<NewMember>,
) -> Result<Answer, Failure> {
    let (address, remove) = (address.parse()?, replaces.as_deref().map(member).transpose()?);
    let work = async move |command: &Command| {
        // That code means that only the address stands in the way, and not a member still to go.
        let code_of_repeat = match &remove {
            Some(Member::At(old)) if *old == address => ErrorCode::ReplicaOccupied,
            Some(_) => ErrorCode::NoSuchMember,
            None => ErrorCode::ReplicaOccupied,
        };
        let members = VolumeChange::Members { add: Some(address.clone()), remove };
        command.change(&volume, members).await.map(Answer::done).or_else(|error| {
            let is_repeat = Refusal::of(&error).code == code_of_repeat
                && has_current_member(&command.parts, &volume, &address);
            let message = format!("{address} is a current member of {volume} already");
            if is_repeat { Ok(Answer::already_done(message)) } else { Err(error) }
        })
    };
    change.make(work).await
}

fn has_current_member(parts: &Parts, volume: &VolumeName, address: &ReplicaAddress) -> bool {
    let (address, record) = (address.absolute(), parts.relay.find(volume));
    let Some((record, status)) = record.ok().zip(parts.volume_status(volume)) else { return false };
    if status.state == VolumeState::Standby {
        // A standby knows only how many members are current.
        let are_all_current = status.cluster.is_some_and(|it| it.current_members == it.members);
        return are_all_current
            && record.id_at(&address).is_some()
            && !record.is_changing_members();
    }
    status.replicas.iter().any(|ReplicaStatus { address: own, member, state, .. }| {
        let is_there = own.parse().is_ok_and(|own: ReplicaAddress| own.absolute() == address);
        is_there && *member && *state == ReplicaState::Current
    })
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub(super) struct OldMember {
    /// The member's address or id, percent-encoded.
    member: String,
}

/// Takes a member out, or stops adding it.
///
/// If the volume has no such member, that is a success too.
#[utoipa::path(
    delete,
    path = "/v1/volumes/{volume}/members/{member}",
    tag = "members",
    params(Volume, OldMember),
    responses(Outcome)
)]
pub(super) async fn remove_member(
    change: Change,
    Volume { volume }: Volume,
    Path(old): Path<OldMember>,
) -> Result<Answer, Failure> {
    let members = VolumeChange::Members { add: None, remove: Some(member(&old.member)?) };
    let work = async move |command: &Command| {
        Answer::forgiving(command.change(&volume, members).await, ErrorCode::NoSuchMember)
    };
    change.make(work).await
}
