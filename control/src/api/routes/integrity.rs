//! Verifies a volume, and accepts a loss.

use std::time::Duration;

use anyhow::Result;
use axum::Json;
use axum::extract::State;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use utoipa::ToSchema;

use super::change::{Answer, Change, Outcome};
use super::values::{Rate, Volume};
use crate::admin::{ErrorCode, VolumeChange};
use crate::api::control::{Command, Control};
use crate::api::failure::Failure;
use crate::config::VolumeName;
use crate::status::verification::Report;
use crate::support::refusal::require;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Verification {
    /// Rewrites each bad block from a good copy.
    #[serde(default)]
    repair: bool,
    rate_bytes: Option<Rate>,
}

/// Checks all of a volume's data on every replica.
///
/// The answer comes when the pass has ended, however long that takes. Hanging up ends the pass.
#[utoipa::path(post, path = "/v1/volumes/{volume}/verify", tag = "volumes", params(Volume),
    request_body = Verification,
    responses((status = 200, description = "What the pass has found", body = Report)),
)]
pub(super) async fn verify_volume(
    State(control): State<Control>,
    Volume { volume }: Volume,
    Json(Verification { repair, rate_bytes }): Json<Verification>,
) -> Result<Json<Report>, Failure> {
    let verify = VolumeChange::Verify { repair, rate: rate_bytes.map(|rate| rate.0) };
    let work = async move |command: &Command| command.change(&volume, verify).await;
    Ok(Json(control.begin(Duration::ZERO, work).await?.answer().await?))
}

#[derive(Serialize, ToSchema)]
pub(super) struct Loss {
    /// The write that the volume would go on from, and what that may lose.
    message: String,
    /// Stands for exactly this loss.
    loss_id: String,
}

async fn loss(command: &Command, volume: &VolumeName) -> Result<Loss> {
    let message: String =
        command.change(volume, VolumeChange::AcceptLoss { dry_run: true }).await?;
    Ok(Loss { loss_id: hex::encode(&Sha256::digest(&message)[..16]), message })
}

/// Says what may be lost if a waiting volume goes on without its absent members.
///
/// If the volume waits for no such decision, the code is `nothing-to-do`.
#[utoipa::path(get, path = "/v1/volumes/{volume}/loss", tag = "volumes", params(Volume),
    responses((status = 200, description = "What is at stake", body = Loss)),
)]
pub(super) async fn get_loss(
    State(control): State<Control>,
    Volume { volume }: Volume,
) -> Result<Json<Loss>, Failure> {
    let work = async move |command: &Command| loss(command, &volume).await;
    Ok(Json(control.begin(Duration::ZERO, work).await?.answer().await?))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Acceptance {
    /// From `GET /v1/volumes/{volume}/loss`, so that a late repeat cannot accept a later loss.
    loss_id: String,
}

/// Lets a volume go on without its absent members, or after replicas went back in time.
#[utoipa::path(post, path = "/v1/volumes/{volume}/accept-loss", tag = "volumes", params(Volume),
    request_body = Acceptance, responses(Outcome),
)]
pub(super) async fn accept_loss(
    change: Change,
    Volume { volume }: Volume,
    Json(Acceptance { loss_id }): Json<Acceptance>,
) -> Result<Answer, Failure> {
    let work = async move |command: &Command| {
        let accept = async {
            require!(
                loss(command, &volume).await?.loss_id == loss_id,
                Conflict,
                "{volume} faces another loss than that one; look at it again"
            );
            command.change(&volume, VolumeChange::AcceptLoss { dry_run: false }).await
        };
        Answer::forgiving(accept.await, ErrorCode::NothingToDo)
    };
    change.make(work).await
}
