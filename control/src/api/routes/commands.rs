//! The path for `tercet` itself. It takes what the admin socket takes and answers in the same lines,
//! so a command behaves the same with `--api` as with `--dir`. Its format may change with a release,
//! so the description leaves it out.

use std::time::Duration;

use anyhow::Result;
use axum::body::{Body, Bytes};
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use futures_util::stream;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::time::timeout;

use crate::admin::{Line, Refusal, Request};
use crate::api::control::{Command, Control, PROGRESS_EVERY};
use crate::api::failure::Failure;
use crate::api::server::{Activity, Working};
use crate::status::StatusRequest;

pub(in crate::api) const PATH: &str = "/v1/commands";

fn encode(line: &Line<impl Serialize>) -> Result<Vec<u8>> {
    let mut bytes = serde_json::to_vec(line)?;
    bytes.push(b'\n');
    Ok(bytes)
}

fn last_line(answer: Result<impl Serialize>) -> Result<Vec<u8>> {
    encode(&answer.map_or_else(|error| Line::Err(Refusal::of(&error)), Line::Ok))
}

pub(super) async fn carry_out(
    State(control): State<Control>,
    Extension(activity): Extension<Activity>,
    Json(request): Json<Value>,
) -> Result<Response, Failure> {
    let working = activity.begin_work();
    if let Ok(StatusRequest { status: query }) = StatusRequest::deserialize(&request) {
        let last = async move {
            match control.status(query).await {
                Ok((status, listing)) => listing.encode(|| last_line(Ok(status))).await,
                Err(error) => last_line(Err::<(), _>(error)).map(Bytes::from),
            }
        };
        return Ok(lines(working, String::new, last));
    }
    let request = Request::deserialize(request).map_err(|cause| {
        Failure::malformed(format!("the process does not know this request: {cause}"))
    })?;
    let work = async |command: &Command| command.carry_out::<Value>(request).await;
    let mut running = control.begin(Duration::ZERO, work).await?;
    let progress = running.follow_progress();
    Ok(lines(working, progress, async move { last_line(running.answer().await).map(Bytes::from) }))
}

/// Streams the progress until the last line is there.
fn lines(
    working: Working,
    progress: impl Fn() -> String + Send + 'static,
    last: impl Future<Output = Result<Bytes>> + Send + 'static,
) -> Response {
    let lines = stream::unfold(Some((working, progress, Box::pin(last))), |state| async {
        let (working, progress, mut last) = state?;
        Some(match timeout(PROGRESS_EVERY, &mut last).await {
            Ok(line) => (line, None),
            Err(_) => {
                let line = encode(&Line::<()>::Progress(progress())).map(Bytes::from);
                (line, Some((working, progress, last)))
            }
        })
    });
    ([(CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(lines)).into_response()
}
