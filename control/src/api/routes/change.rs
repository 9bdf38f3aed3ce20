//! How a request that changes something is carried out and answered.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use axum::Json;
use axum::extract::FromRequestParts;
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use tokio::sync::watch;
use tokio::time::timeout;
use utoipa::{IntoResponses, ToSchema};

use crate::admin::{ErrorCode, Refusal};
use crate::api::control::{Command, Control, PROGRESS_EVERY};
use crate::api::failure::Failure;

/// It is below the time after which common proxies give up on an answer.
const WAIT: Duration = Duration::from_secs(20);
const WAIT_MAX: Duration = Duration::from_secs(3600);
/// How long a command goes on waiting after its caller has left. That is ample for another relay to
/// begin it, and yet commands that wait for ever do not pile up.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Serialize, ToSchema)]
pub(super) struct Answer {
    #[serde(skip)]
    status: StatusCode,
    /// Always true.
    ok: bool,
    /// What was done, or with status 202 what is being waited for. The wording is not stable.
    message: String,
    /// The request found nothing left to do, as a repeat does. Some repeats do not notice.
    already_done: bool,
    /// The id of the volume that was to be created.
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
}

/// The successes of a change, for the description.
#[derive(IntoResponses)]
#[expect(dead_code, reason = "it only describes what `Answer` does")]
pub(super) enum Outcome {
    /// The change is made.
    #[response(status = 200)]
    Done(Answer),
    /// The change is not finished after 20 s, or the seconds of the header `Prefer: wait=N`. Repeat
    /// the request to wait for it again.
    #[response(status = 202)]
    UnderWay(Answer),
}

impl Answer {
    pub(super) fn done(message: String) -> Self {
        Self { status: StatusCode::OK, ok: true, message, already_done: false, id: None }
    }

    pub(super) fn already_done(message: String) -> Self {
        Self { already_done: true, ..Self::done(message) }
    }

    fn under_way(progress: String) -> Self {
        let message = if progress.is_empty() { "the change is under way".into() } else { progress };
        Self { status: StatusCode::ACCEPTED, ..Self::done(message) }
    }

    pub(super) fn created(self, id: String) -> Self {
        let status = if self.already_done { StatusCode::OK } else { StatusCode::CREATED };
        Self { status, id: Some(id), ..self }
    }

    /// A refusal with this code means that the work was done before.
    pub(super) fn forgiving(answer: Result<String>, forgiven: ErrorCode) -> Result<Self> {
        answer.map(Self::done).or_else(|error| match Refusal::of(&error) {
            Refusal { code, message } if code == forgiven => Ok(Self::already_done(message)),
            _ => Err(error),
        })
    }
}

impl IntoResponse for Answer {
    fn into_response(self) -> Response {
        (self.status, Json(self)).into_response()
    }
}

/// The long commands that are under way, by what they were asked. Each request has this as an
/// extension.
#[derive(Clone, Default)]
pub(super) struct LongCommands(Arc<Mutex<HashMap<String, watch::Receiver<Stage>>>>);

#[derive(Clone)]
enum Stage {
    UnderWay(String),
    Ended(Result<Answer, Failure>),
}

/// A request's way to make a change.
pub(super) struct Change {
    control: Control,
    long_commands: LongCommands,
    wait: Duration,
}

impl FromRequestParts<Control> for Change {
    type Rejection = Infallible;

    async fn from_request_parts(head: &mut Parts, control: &Control) -> Result<Self, Infallible> {
        // RFC 7240 has a server ignore the preferences that it does not understand.
        let lines = head.headers.get_all("prefer").iter().filter_map(|line| line.to_str().ok());
        let mut preferences = lines.flat_map(|line| line.split(','));
        let wait = preferences.find_map(|one| one.trim().strip_prefix("wait=")?.parse().ok());
        Ok(Self {
            control: control.clone(),
            long_commands: head.extensions.remove().expect("the router adds it"),
            wait: wait.map_or(WAIT, Duration::from_secs).min(WAIT_MAX),
        })
    }
}

impl Change {
    /// For a command that records what is wanted, and then only waits while the relay does it.
    pub(super) async fn make(
        self,
        work: impl AsyncFnOnce(&Command) -> Result<Answer> + Send + 'static,
    ) -> Result<Answer, Failure> {
        let mut running = self.control.begin(PATIENCE, work).await?;
        match timeout(self.wait, running.answer()).await {
            Ok(answer) => Ok(answer?),
            Err(_) => Ok(Answer::under_way(running.follow_progress()())),
        }
    }

    /// For a command that takes each step itself, and so must go on without its caller. A request
    /// with the same `key` waits for that command, and starts no second one beside it.
    pub(super) async fn make_or_join(
        self,
        key: String,
        work: impl AsyncFnOnce(&Command) -> Result<Answer> + Send + 'static,
    ) -> Result<Answer, Failure> {
        let start = || {
            let (report, stages) = watch::channel(Stage::UnderWay(String::new()));
            tokio::spawn(async move {
                let ended = follow(self.control, work, &report).await;
                report.send_replace(Stage::Ended(ended));
            });
            stages
        };
        let mut stages = {
            let mut all = self.long_commands.0.lock().expect("a panic aborts the process");
            all.retain(|_, stages| matches!(*stages.borrow(), Stage::UnderWay(_)));
            all.entry(key).or_insert_with(start).clone()
        };
        _ = timeout(self.wait, stages.wait_for(|stage| matches!(stage, Stage::Ended(_)))).await;
        match stages.borrow().clone() {
            Stage::UnderWay(progress) => Ok(Answer::under_way(progress)),
            Stage::Ended(answer) => answer,
        }
    }
}

async fn follow(
    control: Control,
    work: impl AsyncFnOnce(&Command) -> Result<Answer> + Send + 'static,
    report: &watch::Sender<Stage>,
) -> Result<Answer, Failure> {
    let mut running = control.begin(Duration::ZERO, work).await?;
    let progress = running.follow_progress();
    loop {
        match timeout(PROGRESS_EVERY, running.answer()).await {
            Ok(answer) => return Ok(answer?),
            Err(_) => _ = report.send_replace(Stage::UnderWay(progress())),
        }
    }
}
