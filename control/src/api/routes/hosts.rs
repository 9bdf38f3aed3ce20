//! Lists and changes the replica hosts, and rebalances.

use std::time::Duration;

use axum::Json;
use axum::extract::{Path, Query, State};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::change::{Answer, Change, Outcome};
use crate::admin::{ErrorCode, HostChange, Request};
use crate::api::control::{Command, Control};
use crate::api::failure::Failure;
use crate::status::HostStatus;

#[derive(Serialize, ToSchema)]
pub(super) struct Hosts {
    hosts: Vec<HostStatus>,
}

/// Lists the replica hosts that have registered.
#[utoipa::path(get, path = "/v1/hosts", tag = "hosts",
    responses((status = 200, description = "The hosts", body = Hosts)),
)]
pub(super) async fn list_hosts(State(control): State<Control>) -> Result<Json<Hosts>, Failure> {
    let work = async |command: &Command| command.carry_out(Request::ListHosts).await;
    Ok(Json(Hosts { hosts: control.begin(Duration::ZERO, work).await?.answer().await? }))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub(super) struct Host {
    /// The host's name or address, percent-encoded.
    host: String,
}

async fn order(change: Change, request: Request) -> Result<Answer, Failure> {
    let is_long = matches!(
        request,
        Request::Rebalance { .. } | Request::Host { change: HostChange::Refill, .. }
    );
    let key = format!("{request:?}");
    let work = async |command: &Command| command.carry_out(request).await.map(Answer::done);
    if is_long { change.make_or_join(key, work).await } else { change.make(work).await }
}

/// Moves a host's copies to other hosts, and gives it no new ones.
#[utoipa::path(
    post,
    path = "/v1/hosts/{host}/drain",
    tag = "hosts",
    params(Host),
    responses(Outcome)
)]
pub(super) async fn drain_host(
    change: Change,
    Path(Host { host }): Path<Host>,
) -> Result<Answer, Failure> {
    order(change, Request::Host { host, change: HostChange::Drain }).await
}

/// Lets a drained host take copies again.
#[utoipa::path(
    post,
    path = "/v1/hosts/{host}/resume",
    tag = "hosts",
    params(Host),
    responses(Outcome)
)]
pub(super) async fn resume_host(
    change: Change,
    Path(Host { host }): Path<Host>,
) -> Result<Answer, Failure> {
    order(change, Request::Host { host, change: HostChange::Resume }).await
}

/// Gives a host's new, empty disk a copy of each volume that the old one had.
#[utoipa::path(
    post,
    path = "/v1/hosts/{host}/refill",
    tag = "hosts",
    params(Host),
    responses(Outcome)
)]
pub(super) async fn refill_host(
    change: Change,
    Path(Host { host }): Path<Host>,
) -> Result<Answer, Failure> {
    order(change, Request::Host { host, change: HostChange::Refill }).await
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct Removal {
    /// Forgets it even if it still has copies.
    #[serde(default)]
    force: bool,
}

/// Forgets a host.
///
/// If there is no such host, that is a success too.
#[utoipa::path(
    delete,
    path = "/v1/hosts/{host}",
    tag = "hosts",
    params(Host, Removal),
    responses(Outcome)
)]
pub(super) async fn remove_host(
    change: Change,
    Path(Host { host }): Path<Host>,
    Query(Removal { force }): Query<Removal>,
) -> Result<Answer, Failure> {
    let request = Request::Host { host, change: HostChange::Remove { force } };
    let work = async |command: &Command| {
        let removed = command.carry_out(request).await;
        Answer::forgiving(removed, ErrorCode::NoSuchHost)
    };
    change.make(work).await
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Rebalancing {
    /// Evens out the copies among the hosts. With neither this nor `relays`, both are done.
    #[serde(default)]
    copies: bool,
    /// Evens out the volumes among the relays.
    #[serde(default)]
    relays: bool,
    /// Only says what would move.
    #[serde(default)]
    dry_run: bool,
}

/// Evens out the copies among the hosts, the volumes among the relays, or both.
#[utoipa::path(post, path = "/v1/rebalance", tag = "hosts", request_body = Rebalancing,
    responses(Outcome),
)]
pub(super) async fn rebalance(
    change: Change,
    Json(Rebalancing { copies, relays, dry_run }): Json<Rebalancing>,
) -> Result<Answer, Failure> {
    order(change, Request::Rebalance { copies, relays, dry_run }).await
}
