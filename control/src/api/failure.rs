//! How the API says no: the object that `--json` prints, under the status that fits its code.

use axum::Json;
use axum::body::to_bytes;
use axum::http::StatusCode;
use axum::http::header::{ALLOW, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::admin::{ErrorCode, Refusal};
use crate::status::schema;

const REJECTION_BYTES_MAX: usize = 256 << 10;

/// The body of every answer with a status of 400 or more.
#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub(super) struct Failure {
    #[serde(skip)]
    status: StatusCode,
    /// Always false.
    ok: bool,
    pub error: Cause,
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub(super) struct Cause {
    /// The codes are stable, and later releases may add to them.
    #[schema(value_type = schema::ErrorCode)]
    pub code: ErrorCode,
    pub message: String,
}

impl Failure {
    pub(super) fn new(status: StatusCode, code: ErrorCode, message: impl Into<String>) -> Self {
        Self { status, ok: false, error: Cause { code, message: message.into() } }
    }

    /// For a request that does not fit the OpenAPI description.
    pub(super) fn malformed(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, ErrorCode::InvalidArgument, message.to_string())
    }
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        use ErrorCode::*;
        let Refusal { code, message } = Refusal::of(&error);
        let status = match code {
            NoSuchClient | NoSuchGrant | NoSuchHost | NoSuchMember | NoSuchRelay
            | NoSuchSnapshot | NoSuchVolume => StatusCode::NOT_FOUND,
            EtcdUnavailable | Interrupted | NotRunning | NotServing => {
                StatusCode::SERVICE_UNAVAILABLE
            }
            StorageFailed | Other => StatusCode::INTERNAL_SERVER_ERROR,
            // The request is well-formed, and the cluster as it stands cannot do it.
            _ => StatusCode::CONFLICT,
        };
        Self::new(status, code, message)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        (self.status, Json(self)).into_response()
    }
}

/// Gives axum's own rejections, which are plain text or empty, the form of all other failures.
pub(super) async fn as_json(response: Response) -> Response {
    let is_json = response.headers().get(CONTENT_TYPE).is_some_and(|it| it == "application/json");
    if is_json || !response.status().is_client_error() {
        return response;
    }
    let (head, body) = response.into_parts();
    let text = to_bytes(body, REJECTION_BYTES_MAX).await.unwrap_or_default();
    let text = String::from_utf8_lossy(&text);
    let (status, message) = match head.status {
        StatusCode::NOT_FOUND => (head.status, "there is no such path; see /openapi.json"),
        StatusCode::METHOD_NOT_ALLOWED => (head.status, "this path does not take that method"),
        StatusCode::UNPROCESSABLE_ENTITY => (StatusCode::BAD_REQUEST, &*text),
        status => (status, &*text),
    };
    let mut response = Failure::new(status, ErrorCode::InvalidArgument, message).into_response();
    response.headers_mut().extend(head.headers.get(ALLOW).map(|methods| (ALLOW, methods.clone())));
    response
}
