//! The API's paths. Each handler also describes itself, and the OpenAPI description is made of that.

mod access;
mod change;
mod clients;
mod commands;
mod hosts;
mod integrity;
mod members;
mod mirrors;
mod readiness;
mod relays;
mod reservations;
mod settings;
mod snapshots;
mod status;
mod values;
mod volumes;

use axum::body::Bytes;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Router, middleware};
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::openapi::{self, Content, Ref, ResponseBuilder};
use utoipa::{OpenApi, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::control::Control;
use super::failure::Failure;
use super::guard;
use crate::http::Acceptor;
pub(super) use commands::PATH as COMMANDS_PATH;

#[derive(OpenApi)]
#[openapi(
    info(
        title = "tercet",
        description = "Manages the volumes, relays and hosts of a tercet cluster. Any relay takes \
                       any request, and every request is safe to repeat.",
    ),
    components(schemas(Failure)),
    security(("token" = []))
)]
struct Description;

/// Any request may fail in these ways.
const FAILURES: [(&str, &str); 10] = [
    ("400", "The request does not fit this description"),
    ("401", "The token is missing or wrong"),
    ("403", "The token opens only the paths for readiness"),
    ("404", "Nothing has that name"),
    ("409", "The cluster cannot do that as it stands, and the code says why"),
    ("413", "The body is too large"),
    ("415", "The body is not marked as JSON"),
    ("429", "Too many commands are under way"),
    ("500", "The relay's own storage has failed, or there is another cause"),
    ("503", "The relay, the volume or etcd is not available"),
];

pub(super) fn router(acceptor: Acceptor) -> Router<Control> {
    let (router, mut description) = OpenApiRouter::with_openapi(Description::openapi())
        .routes(routes!(readiness::relay_is_ready))
        .routes(routes!(readiness::volume_is_ready))
        .routes(routes!(status::get_status))
        .routes(routes!(status::list_events))
        .routes(routes!(volumes::list_volumes))
        .routes(routes!(
            volumes::get_volume,
            volumes::create_volume,
            settings::set_volume,
            volumes::delete_volume
        ))
        .routes(routes!(volumes::grow_volume))
        .routes(routes!(snapshots::list_snapshots))
        .routes(routes!(snapshots::create_snapshot, snapshots::delete_snapshot))
        .routes(routes!(snapshots::roll_back))
        .routes(routes!(mirrors::get_mirror, mirrors::add_mirror, mirrors::remove_mirror))
        .routes(routes!(mirrors::sync_mirror))
        .routes(routes!(mirrors::promote))
        .routes(routes!(integrity::verify_volume))
        .routes(routes!(integrity::get_loss))
        .routes(routes!(integrity::accept_loss))
        .routes(routes!(members::add_member))
        .routes(routes!(members::remove_member))
        .routes(routes!(access::get_access))
        .routes(routes!(access::grant, access::revoke))
        .routes(routes!(access::confirm_access))
        .routes(routes!(access::reload))
        .routes(routes!(reservations::clear_reservation))
        .routes(routes!(clients::list_clients))
        .routes(routes!(clients::evict_client))
        .routes(routes!(relays::hand_over_volume))
        .routes(routes!(relays::hand_over_relay))
        .routes(routes!(hosts::list_hosts))
        .routes(routes!(hosts::remove_host))
        .routes(routes!(hosts::drain_host))
        .routes(routes!(hosts::resume_host))
        .routes(routes!(hosts::refill_host))
        .routes(routes!(hosts::rebalance))
        .split_for_parts();
    complete(&mut description);
    let description = Bytes::from(description.to_json().expect("the description is plain data"));
    router
        .route("/openapi.json", get(async move || json(description)))
        .route(commands::PATH, post(commands::carry_out))
        .layer(Extension(change::LongCommands::default()))
        .layer(middleware::from_fn_with_state(acceptor, guard::admit))
}

/// Adds what all paths have in common.
fn complete(description: &mut openapi::OpenApi) {
    description.info.license = None;
    let scheme = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    description.components.get_or_insert_default().add_security_scheme("token", scheme);
    let operations = description.paths.paths.values_mut().flat_map(|path| {
        [&mut path.get, &mut path.put, &mut path.post, &mut path.patch, &mut path.delete]
    });
    for operation in operations.flatten() {
        for (status, meaning) in FAILURES {
            let body = Content::new(Some(Ref::from_schema_name(Failure::name())));
            let response = ResponseBuilder::new().description(meaning);
            let response = response.content("application/json", body).build();
            operation.responses.responses.entry(status.into()).or_insert(response.into());
        }
    }
}

/// An answer that is encoded already.
fn json(body: Bytes) -> Response {
    ([(CONTENT_TYPE, "application/json")], body).into_response()
}
