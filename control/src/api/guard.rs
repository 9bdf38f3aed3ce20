//! What every request goes through before its route: the token, and the limit on its body.

use axum::Extension;
use axum::body::{Body, to_bytes};
use axum::extract::{Request, State};
use axum::http::header::{AUTHORIZATION, WWW_AUTHENTICATE};
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use http_body_util::LengthLimitError;

use super::failure::{Failure, as_json};
use super::server::{Activity, Peer};
use super::token::{Scope, scope_of};
use crate::admin::ErrorCode;
use crate::http::Acceptor;

const BODY_BYTES_MAX: usize = 64 << 10;

pub(super) async fn admit(
    State(acceptor): State<Acceptor>,
    Extension(Peer(peer)): Extension<Peer>,
    Extension(activity): Extension<Activity>,
    request: Request,
    next: Next,
) -> Result<Response, Failure> {
    let (token, secrets) = (bearer(request.headers()), &acceptor.credentials().secrets);
    match token.and_then(|token| secrets.iter().find_map(|secret| scope_of(secret, token))) {
        Some(Scope::Everything) => {}
        Some(Scope::Readiness) if asks_for_readiness(request.uri().path()) => {}
        Some(Scope::Readiness) => {
            acceptor.note_refusal(peer, "its token is only for readiness");
            let message = "this token opens only /ready and /v1/volumes/NAME/ready";
            return Err(Failure::new(StatusCode::FORBIDDEN, ErrorCode::Unauthorized, message));
        }
        None => {
            let cause = if token.is_some() { "its token is wrong" } else { "it has sent no token" };
            acceptor.note_refusal(peer, cause);
            let message = "send `Authorization: Bearer TOKEN`, with what `tercet token \
                           --secret-file FILE` prints for this relay's secret";
            let failure = Failure::new(StatusCode::UNAUTHORIZED, ErrorCode::Unauthorized, message);
            return Ok(([(WWW_AUTHENTICATE, "Bearer")], failure).into_response());
        }
    }
    let (head, body) = request.into_parts();
    let body = to_bytes(body, BODY_BYTES_MAX).await.map_err(|cause| {
        if cause.into_inner().is::<LengthLimitError>() {
            let message = format!("a request's body has at most {BODY_BYTES_MAX} bytes");
            Failure::new(StatusCode::PAYLOAD_TOO_LARGE, ErrorCode::LimitReached, message)
        } else {
            Failure::malformed("the request's body is cut short")
        }
    })?;
    // serde would take a list for an object, field by field.
    if body.trim_ascii_start().starts_with(b"[") {
        return Err(Failure::malformed("a request's body is a JSON object, and not a list"));
    }
    let _working = activity.begin_work();
    Ok(as_json(next.run(Request::from_parts(head, Body::from(body))).await).await)
}

fn bearer(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(token.trim())
}

/// Goes by whole segments, since a volume may be named `ready`.
fn asks_for_readiness(path: &str) -> bool {
    let segments: Vec<_> = path.split('/').collect();
    matches!(segments[..], ["", "ready"] | ["", "v1", "volumes", _, "ready"])
}
