//! Grants and revokes access to a volume, and reloads the relay's own credentials.

use std::time::Duration;

use anyhow::Result;
use axum::Json;
use axum::extract::{FromRequestParts, Query, State};
use axum::http::request::Parts;
use serde::Deserialize;
use utoipa::{IntoParams, ToSchema};

use super::change::{Answer, Change, Outcome};
use super::values::{Nqn, Volume, name_in_path, parse};
use crate::admin::{AccessAction, ErrorCode, Granted, Holder, NewGrant, Request, VolumeChange};
use crate::api::control::{Command, Control};
use crate::api::failure::Failure;
use crate::config::GrantName;
use crate::status::AccessStatus;
use crate::support::refusal::refusal;

/// The grant that a path names.
#[derive(IntoParams)]
#[into_params(parameter_in = Path)]
pub(super) struct Grant {
    /// The grant's name, percent-encoded. It has 1 to 64 bytes, and no slash, control character or
    /// leading dot.
    #[param(value_type = String, example = "web")]
    grant: GrantName,
}

impl<State: Send + Sync> FromRequestParts<State> for Grant {
    type Rejection = Failure;

    async fn from_request_parts(head: &mut Parts, state: &State) -> Result<Self, Failure> {
        Ok(Self { grant: name_in_path(head, state, "grant").await? })
    }
}

/// Shows who may use a volume.
#[utoipa::path(get, path = "/v1/volumes/{volume}/access", tag = "access", params(Volume),
    responses((status = 200, description = "Whom the volume names", body = AccessStatus)),
)]
pub(super) async fn get_access(
    State(control): State<Control>,
    Volume { volume }: Volume,
) -> Result<Json<AccessStatus>, Failure> {
    let list = VolumeChange::Access(AccessAction::List);
    let work = async move |command: &Command| command.change(&volume, list).await;
    Ok(Json(control.begin(Duration::ZERO, work).await?.answer().await?))
}

/// With neither name, the key is for a native client.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Wanted {
    #[serde(default)]
    read_only: bool,
    /// Makes DH-HMAC-CHAP secrets for this host.
    nvme_host: Option<Nqn>,
    /// Makes no key, and admits the NBD client whose certificate has this name.
    common_name: Option<String>,
}

/// Makes a key for a volume, which is then shut to all whom it does not name.
///
/// If the volume has just such a grant, the answer has that one's key again. A key is sent only over
/// TLS or on loopback.
#[utoipa::path(put, path = "/v1/volumes/{volume}/grants/{grant}", tag = "access",
    params(Volume, Grant), request_body = Wanted,
    responses((status = 200, description = "The grant is made", body = Granted)),
)]
pub(super) async fn grant(
    State(control): State<Control>,
    Volume { volume }: Volume,
    Grant { grant: name }: Grant,
    Json(Wanted { read_only, nvme_host, common_name }): Json<Wanted>,
) -> Result<Json<Granted>, Failure> {
    let holder = match (nvme_host, common_name) {
        (None, None) => Ok(Holder::Native),
        (Some(nqn), None) => nqn.parse().map(Holder::NvmeHost),
        (None, Some(name)) => parse(&name).map(Holder::Certificate),
        (Some(_), Some(_)) => {
            Err(refusal!(InvalidArgument, "give `nvme_host` or `common_name`, not both"))
        }
    }?;
    let wanted = NewGrant { name, holder, is_read_only: read_only, is_repeatable: true };
    let request = Request::Grant { volume: Some(volume), wanted };
    let work = async move |command: &Command| command.carry_out(request).await;
    Ok(Json(control.begin(Duration::ZERO, work).await?.answer().await?))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct Meant {
    /// The grant's id, so that a late repeat spares a new grant of the same name.
    id: String,
}

/// Withdraws a grant, and closes its connections.
///
/// If there is no grant of this name and id, that is a success too.
#[utoipa::path(
    delete,
    path = "/v1/volumes/{volume}/grants/{grant}",
    tag = "access",
    params(Volume, Grant, Meant),
    responses(Outcome)
)]
pub(super) async fn revoke(
    change: Change,
    Volume { volume }: Volume,
    Grant { grant: name }: Grant,
    Query(Meant { id }): Query<Meant>,
) -> Result<Answer, Failure> {
    let revoke = VolumeChange::Access(AccessAction::Revoke { name, id: Some(id) });
    let work = async move |command: &Command| {
        Answer::forgiving(command.change(&volume, revoke).await, ErrorCode::NoSuchGrant)
    };
    change.make(work).await
}

/// Goes on with the catalogue's access list, when the replicas know of a later one that is lost.
#[utoipa::path(
    post,
    path = "/v1/volumes/{volume}/access/confirm",
    tag = "access",
    params(Volume),
    responses(Outcome)
)]
pub(super) async fn confirm_access(
    change: Change,
    Volume { volume }: Volume,
) -> Result<Answer, Failure> {
    let work = async move |command: &Command| {
        let answer = command.change(&volume, VolumeChange::Access(AccessAction::Confirm)).await;
        Answer::forgiving(answer, ErrorCode::NothingToDo)
    };
    change.make(work).await
}

/// Makes this relay read its secrets and certificates again.
#[utoipa::path(post, path = "/v1/reload", tag = "access", responses(Outcome))]
pub(super) async fn reload(change: Change) -> Result<Answer, Failure> {
    change.make(async |it: &Command| it.carry_out(Request::Reload).await.map(Answer::done)).await
}
