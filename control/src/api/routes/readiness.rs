//! The paths by which a proxy finds a relay. Neither costs more with more volumes.

use anyhow::Result;
use axum::extract::State;

use super::change::Answer;
use super::values::Volume;
use crate::api::control::Control;
use crate::api::failure::Failure;
use crate::observe::Parts;
use crate::status::VolumeState;
use crate::support::refusal::{refusal, require};

/// Whether this relay is ready.
///
/// It is ready from when it prints `ready` until it begins to stop. The readiness token will do.
#[utoipa::path(get, path = "/ready", tag = "readiness", responses(
    (status = 200, description = "It is ready", body = Answer),
    (status = 503, description = "It is starting or stopping", body = Failure),
))]
pub(super) async fn relay_is_ready(State(control): State<Control>) -> Result<Answer, Failure> {
    let look = async |parts: Parts| {
        require!(parts.runtime.is_ready(), NotRunning, "the process is starting or stopping");
        Ok(Answer::done("ready".into()))
    };
    Ok(control.look(look).await?)
}

/// Whether this relay serves a volume.
///
/// The readiness token will do.
#[utoipa::path(get, path = "/v1/volumes/{volume}/ready", tag = "readiness", params(Volume), responses(
    (status = 200, description = "This relay serves it", body = Answer),
    (status = 503, description = "Another relay serves it, or none does", body = Failure),
))]
pub(super) async fn volume_is_ready(
    State(control): State<Control>,
    Volume { volume }: Volume,
) -> Result<Answer, Failure> {
    let look = async move |Parts { runtime, relay, .. }| {
        require!(
            runtime.is_listening() && relay.has_looked(),
            NotRunning,
            "the process is starting or stopping"
        );
        relay.find(&volume)?;
        let term = relay
            .open_term(&volume)
            .map_err(|reason| refusal!(NotServing, "{volume} is not served here: {reason}"))?;
        require!(
            term.is_in(VolumeState::Serving),
            NotServing,
            "{volume} is not serving; see `tercet status`"
        );
        Ok(Answer::done(format!("{volume} is served here")))
    };
    Ok(control.look(look).await?)
}
