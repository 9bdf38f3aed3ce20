//! Clears a volume's NVMe reservation.

use axum::extract::Query;
use serde::Deserialize;
use utoipa::IntoParams;

use super::change::{Answer, Change, Outcome};
use super::values::Volume;
use crate::admin::{ErrorCode, VolumeChange};
use crate::api::control::Command;
use crate::api::failure::Failure;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct Meant {
    /// The generation in the volume's status, so that a late repeat spares new registrants.
    #[param(maximum = 4_294_967_295u32, format = Int64)]
    generation: u32,
}

/// Removes a volume's NVMe reservation and all its registrants.
///
/// If there are none of this generation, that is a success too.
#[utoipa::path(
    delete,
    path = "/v1/volumes/{volume}/reservation",
    tag = "access",
    params(Volume, Meant),
    responses(Outcome)
)]
pub(super) async fn clear_reservation(
    change: Change,
    Volume { volume }: Volume,
    Query(Meant { generation }): Query<Meant>,
) -> Result<Answer, Failure> {
    let clear = VolumeChange::ClearReservation { generation: Some(generation) };
    let work = async move |command: &Command| {
        Answer::forgiving(command.change(&volume, clear).await, ErrorCode::NothingToDo)
    };
    change.make(work).await
}
