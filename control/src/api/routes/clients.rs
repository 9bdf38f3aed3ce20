//! Lists and evicts a volume's clients.

use std::time::Duration;

use anyhow::Result;
use axum::Json;
use axum::extract::{Path, Query, State};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::change::{Answer, Change, Outcome};
use super::values::{UnixMs, Volume};
use crate::admin::{ErrorCode, Refusal, VolumeChange};
use crate::api::control::{Command, Control};
use crate::api::failure::Failure;
use crate::status::ClientStatus;

#[derive(Serialize, ToSchema)]
pub(super) struct Clients {
    clients: Vec<ClientStatus>,
}

/// Lists a volume's clients on the relay that serves it.
#[utoipa::path(get, path = "/v1/volumes/{volume}/clients", tag = "clients", params(Volume),
    responses((status = 200, description = "The clients", body = Clients)),
)]
pub(super) async fn list_clients(
    State(control): State<Control>,
    Volume { volume }: Volume,
) -> Result<Json<Clients>, Failure> {
    let work = async move |it: &Command| it.change(&volume, VolumeChange::ListClients).await;
    let clients = control.begin(Duration::ZERO, work).await?.answer().await?;
    Ok(Json(Clients { clients }))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub(super) struct Evicted {
    /// A client's id, or an address for every client there, percent-encoded.
    client: String,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct Eviction {
    /// The client's `since_unix_ms`. Clients that connected later stay, because an id comes back
    /// after a restart, and so may a client.
    #[param(value_type = u64)]
    since_unix_ms: UnixMs,
}

/// Closes a client's connection.
///
/// If there is no such client, that is a success too.
#[utoipa::path(
    delete,
    path = "/v1/volumes/{volume}/clients/{client}",
    tag = "clients",
    params(Volume, Evicted, Eviction),
    responses(Outcome)
)]
pub(super) async fn evict_client(
    change: Change,
    Volume { volume }: Volume,
    Path(Evicted { client }): Path<Evicted>,
    Query(Eviction { since_unix_ms }): Query<Eviction>,
) -> Result<Answer, Failure> {
    let work = async move |command: &Command| {
        let all: Vec<ClientStatus> = command.change(&volume, VolumeChange::ListClients).await?;
        let is_meant = |one: &ClientStatus| {
            (one.id == client || one.address == client) && one.since_unix_ms <= since_unix_ms.0
        };
        let mut lines = Vec::<String>::new();
        for ClientStatus { id, .. } in all.into_iter().filter(is_meant) {
            match command.change(&volume, VolumeChange::Evict(id)).await {
                Err(error) if Refusal::of(&error).code == ErrorCode::NoSuchClient => {}
                line => lines.push(line?),
            }
        }
        Ok(match &lines[..] {
            [] => Answer::already_done(format!("{volume} has no such client from that time")),
            _ => Answer::done(lines.join("\n")),
        })
    };
    change.make(work).await
}
