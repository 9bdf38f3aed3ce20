//! Adds, shows, removes and promotes a volume's mirror.

use std::time::Duration;

use anyhow::Result;
use axum::Json;
use axum::extract::State;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::change::{Answer, Change, Outcome};
use super::values::{MaxLag, Rate, Volume, parse};
use crate::admin::{self, ErrorCode, MirrorAction, VolumeChange};
use crate::api::control::{Command, Control};
use crate::api::failure::Failure;
use crate::status::MirrorStatus;

#[derive(Serialize, ToSchema)]
pub(super) struct Mirror {
    /// `null` if the volume is neither end of a mirror.
    mirror: Option<MirrorStatus>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct NewMirror {
    /// The `mirror_listen` of each far relay, as `tcp:HOST:PORT`.
    addresses: Vec<String>,
    /// The far volume's name. By default, the same as here.
    peer: Option<String>,
    max_lag_ms: Option<MaxLag>,
    rate_bytes: Option<Rate>,
    /// Takes the far volume even if it is unrelated or has writes of its own. It keeps those in a
    /// snapshot. A repeat with this also undoes a promotion.
    #[serde(default)]
    overwrite: bool,
}

impl NewMirror {
    fn action(&self) -> Result<MirrorAction> {
        Ok(MirrorAction::Add(admin::NewMirror {
            to: self.addresses.iter().map(|address| parse(address)).collect::<Result<_>>()?,
            target_name: self.peer.as_deref().map(parse).transpose()?,
            max_lag: self.max_lag_ms.map(|lag| lag.0),
            rate: self.rate_bytes.map(|rate| rate.0),
            overwrite: self.overwrite,
        }))
    }
}

/// Shows a volume's mirror, as the relay that serves the volume sees it.
#[utoipa::path(get, path = "/v1/volumes/{volume}/mirror", tag = "mirrors", params(Volume),
    responses((status = 200, description = "The mirror", body = Mirror)),
)]
pub(super) async fn get_mirror(
    State(control): State<Control>,
    Volume { volume }: Volume,
) -> Result<Json<Mirror>, Failure> {
    let work = async move |it: &Command| {
        it.change(&volume, VolumeChange::Mirror(MirrorAction::Status)).await
    };
    let mirror = control.begin(Duration::ZERO, work).await?.answer().await?;
    Ok(Json(Mirror { mirror }))
}

/// Mirrors a volume to another cluster, or changes the settings of its mirror.
///
/// The answer does not wait for the first transfer.
#[utoipa::path(put, path = "/v1/volumes/{volume}/mirror", tag = "mirrors", params(Volume),
    request_body = NewMirror, responses(Outcome),
)]
pub(super) async fn add_mirror(
    change: Change,
    Volume { volume }: Volume,
    Json(wanted): Json<NewMirror>,
) -> Result<Answer, Failure> {
    let action = wanted.action()?;
    let key = format!("mirror {volume}/{action:?}");
    let work = async move |command: &Command| {
        command.change(&volume, VolumeChange::Mirror(action)).await.map(Answer::done)
    };
    change.make_or_join(key, work).await
}

/// Stops mirroring a volume. The far volume stays.
///
/// If the volume has no mirror, that is a success too.
#[utoipa::path(
    delete,
    path = "/v1/volumes/{volume}/mirror",
    tag = "mirrors",
    params(Volume),
    responses(Outcome)
)]
pub(super) async fn remove_mirror(
    change: Change,
    Volume { volume }: Volume,
) -> Result<Answer, Failure> {
    let work = async move |command: &Command| {
        let answer = command.change(&volume, VolumeChange::Mirror(MirrorAction::Remove)).await;
        Answer::forgiving(answer, ErrorCode::NothingToDo)
    };
    change.make(work).await
}

/// Sends now, and waits until the far volume has all that has been written.
///
/// A repeat also waits for what has been written in between, so allow for a whole transfer with the
/// header `Prefer: wait=N`.
#[utoipa::path(
    post,
    path = "/v1/volumes/{volume}/mirror/sync",
    tag = "mirrors",
    params(Volume),
    responses(Outcome)
)]
pub(super) async fn sync_mirror(
    change: Change,
    Volume { volume }: Volume,
) -> Result<Answer, Failure> {
    let work = async move |command: &Command| {
        command.change(&volume, VolumeChange::Mirror(MirrorAction::Sync)).await.map(Answer::done)
    };
    change.make(work).await
}

/// Makes a mirror's far volume writable, with the last moment that has arrived whole.
///
/// If the volume is writable already, that is a success too.
#[utoipa::path(
    post,
    path = "/v1/volumes/{volume}/mirror/promote",
    tag = "mirrors",
    params(Volume),
    responses(Outcome)
)]
pub(super) async fn promote(change: Change, Volume { volume }: Volume) -> Result<Answer, Failure> {
    let work = async move |command: &Command| {
        let answer = command.change(&volume, VolumeChange::Mirror(MirrorAction::Promote)).await;
        Answer::forgiving(answer, ErrorCode::NothingToDo)
    };
    change.make(work).await
}
