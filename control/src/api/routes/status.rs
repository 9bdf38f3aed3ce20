//! The status and the events.

use axum::extract::{Query, State};
use axum::response::Response;
use serde::Deserialize;
use utoipa::IntoParams;

use super::json;
use super::values::UnixMs;
use crate::api::control::Control;
use crate::api::failure::Failure;
use crate::log::events::{self, History, TimedEntry};
use crate::observe::Parts;
use crate::status::{self, Status};

/// The status of the cluster, as this relay sees it.
///
/// This is what `tercet status --json` prints. With `limit=0` it is only a summary.
#[utoipa::path(get, path = "/v1/status", tag = "status", params(status::Query), responses(
    (status = 200, description = "The status, whether it is healthy or not", body = Status),
))]
pub(super) async fn get_status(
    State(control): State<Control>,
    Query(query): Query<status::Query>,
) -> Result<Response, Failure> {
    let (status, listing) = control.status(query).await?;
    Ok(json(listing.encode_json(status).await?))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct EventFilter {
    /// Only the events of the volume with this name.
    volume: Option<String>,
    /// Only the events at this time or later.
    #[param(value_type = Option<u64>)]
    since_unix_ms: Option<UnixMs>,
}

/// The changes of state that this relay has seen.
#[utoipa::path(get, path = "/v1/events", tag = "status", params(EventFilter), responses(
    (status = 200, description = "The events, oldest first", body = History),
))]
pub(super) async fn list_events(
    State(control): State<Control>,
    Query(EventFilter { volume, since_unix_ms }): Query<EventFilter>,
) -> Result<Response, Failure> {
    let dir = control.look(async |parts: Parts| Ok(parts.runtime.config.dir.clone())).await?;
    let is_wanted = move |TimedEntry { time_unix_ms, entry }: &TimedEntry| {
        (volume.is_none() || entry.volume == volume)
            && since_unix_ms.is_none_or(|since| *time_unix_ms >= since.0)
    };
    let read = move || {
        let mut history = events::read_if_any(&dir)?.unwrap_or_default();
        history.entries.retain(is_wanted);
        Ok(serde_json::to_vec(&history)?)
    };
    Ok(json(control.begin_listing().await.encode(read).await?))
}
