//! Lists, takes and deletes a volume's snapshots, and rolls it back.

use std::time::Duration;

use axum::Json;
use axum::extract::{FromRequestParts, Query, State};
use axum::http::request::Parts;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::change::{Answer, Change, Outcome};
use super::values::{Volume, name_in_path};
use crate::admin::{ErrorCode, SnapshotAction, VolumeChange};
use crate::api::control::{Command, Control};
use crate::api::failure::Failure;
use crate::config::{SnapshotName, VolumeName};
use crate::status::SnapshotStatus;

#[derive(Serialize, ToSchema)]
pub(super) struct Snapshots {
    snapshots: Vec<SnapshotStatus>,
}

/// The snapshot that a path names.
#[derive(IntoParams)]
#[into_params(parameter_in = Path)]
pub(super) struct Snapshot {
    /// The snapshot's name, percent-encoded. It has 1 to 64 bytes, and no slash, control character
    /// or leading dot.
    #[param(value_type = String, example = "monday")]
    snapshot: SnapshotName,
}

impl<State: Send + Sync> FromRequestParts<State> for Snapshot {
    type Rejection = Failure;

    async fn from_request_parts(head: &mut Parts, state: &State) -> Result<Self, Failure> {
        Ok(Self { snapshot: name_in_path(head, state, "snapshot").await? })
    }
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct Meant {
    /// The snapshot's id, so that a late repeat does not take a new one of the same name for it.
    #[param(maximum = 4294967295u32, format = Int64)]
    id: u32,
}

/// A refusal with the code `forgiven` means that the work was done before.
async fn act(
    change: Change,
    volume: VolumeName,
    (name, action): (SnapshotName, SnapshotAction),
    forgiven: Option<ErrorCode>,
) -> Result<Answer, Failure> {
    let work = async move |command: &Command| {
        let answer = command.change(&volume, VolumeChange::Snapshot(name, action)).await;
        match forgiven {
            Some(code) => Answer::forgiving(answer, code),
            None => answer.map(Answer::done),
        }
    };
    change.make(work).await
}

/// Lists a volume's snapshots, oldest first.
#[utoipa::path(get, path = "/v1/volumes/{volume}/snapshots", tag = "snapshots", params(Volume),
    responses((status = 200, description = "The snapshots", body = Snapshots)),
)]
pub(super) async fn list_snapshots(
    State(control): State<Control>,
    Volume { volume }: Volume,
) -> Result<Json<Snapshots>, Failure> {
    let work = async move |it: &Command| it.change(&volume, VolumeChange::ListSnapshots).await;
    let snapshots = control.begin(Duration::ZERO, work).await?.answer().await?;
    Ok(Json(Snapshots { snapshots }))
}

/// Takes a snapshot.
///
/// If the volume has one of this name, that is a success too, and it keeps its moment.
#[utoipa::path(
    put,
    path = "/v1/volumes/{volume}/snapshots/{snapshot}",
    tag = "snapshots",
    params(Volume, Snapshot),
    responses(Outcome)
)]
pub(super) async fn create_snapshot(
    change: Change,
    Volume { volume }: Volume,
    Snapshot { snapshot }: Snapshot,
) -> Result<Answer, Failure> {
    act(change, volume, (snapshot, SnapshotAction::Create), Some(ErrorCode::SnapshotExists)).await
}

/// Deletes a snapshot.
///
/// If there is no snapshot of this name and id, that is a success too.
#[utoipa::path(
    delete,
    path = "/v1/volumes/{volume}/snapshots/{snapshot}",
    tag = "snapshots",
    params(Volume, Snapshot, Meant),
    responses(Outcome)
)]
pub(super) async fn delete_snapshot(
    change: Change,
    Volume { volume }: Volume,
    Snapshot { snapshot }: Snapshot,
    Query(Meant { id }): Query<Meant>,
) -> Result<Answer, Failure> {
    let action = SnapshotAction::Delete { id: Some(id) };
    act(change, volume, (snapshot, action), Some(ErrorCode::NoSuchSnapshot)).await
}

/// Makes the volume's data that of a snapshot again.
///
/// What was written since is lost, unless a later snapshot has it. No snapshot is deleted. The volume
/// must have no clients.
#[utoipa::path(
    post,
    path = "/v1/volumes/{volume}/snapshots/{snapshot}/rollback",
    tag = "snapshots",
    params(Volume, Snapshot, Meant),
    responses(Outcome)
)]
pub(super) async fn roll_back(
    change: Change,
    Volume { volume }: Volume,
    Snapshot { snapshot }: Snapshot,
    Query(Meant { id }): Query<Meant>,
) -> Result<Answer, Failure> {
    act(change, volume, (snapshot, SnapshotAction::RollBack { id: Some(id) }), None).await
}
