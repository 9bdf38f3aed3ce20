//! Moves volumes between relays. Each request names where they go or where they come from, so a
//! repeat cannot move them back.

use axum::Json;
use axum::extract::Path;
use serde::Deserialize;
use utoipa::{IntoParams, ToSchema};

use super::change::{Answer, Change, Outcome};
use super::values::{Volume, parse};
use crate::admin::Request;
use crate::api::control::Command;
use crate::api::failure::Failure;
use crate::status::Query;
use crate::support::refusal::require;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct VolumeHandover {
    /// The name of the relay that is to serve it.
    to: String,
}

/// Moves a volume to a relay.
#[utoipa::path(post, path = "/v1/volumes/{volume}/handover", tag = "relays", params(Volume),
    request_body = VolumeHandover, responses(Outcome),
)]
pub(super) async fn hand_over_volume(
    change: Change,
    Volume { volume }: Volume,
    Json(VolumeHandover { to }): Json<VolumeHandover>,
) -> Result<Answer, Failure> {
    let request = Request::Handover { volume: Some(volume), to: Some(to) };
    change.make(async |it: &Command| it.carry_out(request).await.map(Answer::done)).await
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub(super) struct Predecessor {
    /// The name of the relay that is to give volumes away, percent-encoded.
    relay: String,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct RelayHandover {
    /// The name of the relay that is to serve them. By default, each goes to the idlest.
    to: Option<String>,
    /// Only this volume.
    volume: Option<String>,
}

/// Moves the volumes that a relay serves to other relays.
///
/// If that relay serves none, or is gone, that is a success too.
#[utoipa::path(post, path = "/v1/relays/{relay}/handover", tag = "relays", params(Predecessor),
    request_body = RelayHandover, responses(Outcome),
)]
pub(super) async fn hand_over_relay(
    change: Change,
    Path(Predecessor { relay }): Path<Predecessor>,
    Json(RelayHandover { to, volume }): Json<RelayHandover>,
) -> Result<Answer, Failure> {
    let key = format!("handover {:?}", (&relay, &to, &volume));
    let work = async move |command: &Command| {
        let (parts, served_by) = (&command.parts, Some(relay.clone()));
        require!(
            parts.relay.is_etcd_connected(),
            EtcdUnavailable,
            "a handover needs etcd, which is away or not configured"
        );
        if let Some(name) = &volume {
            parts.relay.find(&parse(name)?)?;
        }
        let query = Query { volume, served_by: served_by.clone(), ..Query::default() };
        let served = parts.snapshot(&query).await.volumes.into_iter();
        let mut lines = Vec::<String>::new();
        for label in served.flat_map(|status| status.name.parse()).collect::<Vec<_>>() {
            // A request at another relay may be at work on the same list.
            if parts.volume_status(&label).is_some_and(|status| status.served_by == served_by) {
                let request = Request::Handover { volume: Some(label), to: to.clone() };
                lines.push(command.carry_out(request).await?);
            }
        }
        Ok(match &lines[..] {
            [] => Answer::already_done(format!("{relay} serves no such volume")),
            _ => Answer::done(lines.join("\n")),
        })
    };
    change.make_or_join(key, work).await
}
