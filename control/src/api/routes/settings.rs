//! Changes a volume's settings.

use anyhow::Result;
use axum::Json;
use serde::{Deserialize, Deserializer};
use utoipa::ToSchema;

use super::change::{Answer, Change, Outcome};
use super::values::{
    Copies, Nqn, Rate, ScrubPeriod, SnapshotCount, SnapshotPeriod, Span, Volume, parse,
};
use crate::admin::{SettingsChange, VolumeChange};
use crate::api::control::Command;
use crate::api::failure::Failure;
use crate::config::{self, Durability};
use crate::status::schema;

/// A setting that is left out stays as it is. So does a null, unless its meaning is given.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Settings {
    #[schema(value_type = Option<schema::Durability>)]
    durability: Option<Durability>,
    /// How long a request waits for a majority before it fails. With null it waits for ever.
    #[serde(default, deserialize_with = "present")]
    #[schema(value_type = Option<Span>)]
    no_quorum_timeout_ms: Option<Option<Span>>,
    /// How long a recovery after a power loss waits for absent members.
    recovery_grace_ms: Option<Span>,
    repair_rate_bytes: Option<Rate>,
    /// From the end of one scrub to the start of the next. Null turns scrubs off.
    #[serde(default, deserialize_with = "present")]
    #[schema(value_type = Option<ScrubPeriod>)]
    scrub_every_ms: Option<Option<ScrubPeriod>>,
    /// How fast a scrub reads. Null restores the default.
    #[serde(default, deserialize_with = "present")]
    #[schema(value_type = Option<Rate>)]
    scrub_rate_bytes: Option<Option<Rate>>,
    /// How often a snapshot is taken. Null turns the schedule off, and deletes no snapshot.
    #[serde(default, deserialize_with = "present")]
    #[schema(value_type = Option<SnapshotPeriod>)]
    snapshot_every_ms: Option<Option<SnapshotPeriod>>,
    snapshot_keep: Option<SnapshotCount>,
    /// The NVMe hosts that may connect. With an empty list, any may.
    nvme_hosts: Option<Vec<Nqn>>,
    /// The relay that is to serve it whenever that one runs. Null removes the preference.
    #[serde(default, deserialize_with = "present")]
    #[schema(value_type = Option<String>)]
    prefer: Option<Option<String>>,
    copies: Option<Copies>,
}

/// Tells a null from a field that is left out.
fn present<'de, T: Deserialize<'de>, D: Deserializer<'de>>(from: D) -> Result<Option<T>, D::Error> {
    T::deserialize(from).map(Some)
}

impl Settings {
    fn into_change(self) -> Result<SettingsChange> {
        fn or_empty<T>(value: Option<T>, text: fn(T) -> String) -> String {
            value.map(text).unwrap_or_default()
        }

        let scrub_every =
            self.scrub_every_ms.map(|it| it.map_or_else(|| parse("never"), |it| Ok(it.0)));
        Ok(SettingsChange {
            durability: self.durability,
            no_quorum_timeout: (self.no_quorum_timeout_ms)
                .map(|span| or_empty(span, |span| format!("{}ms", span.0.as_millis()))),
            recovery_grace: self.recovery_grace_ms.map(|span| config::Span(span.0)),
            repair_rate: self.repair_rate_bytes.map(|rate| rate.0),
            scrub_every: scrub_every.transpose()?,
            scrub_rate: (self.scrub_rate_bytes)
                .map(|rate| or_empty(rate, |rate| rate.0.bytes_per_second().to_string())),
            snapshot_every: (self.snapshot_every_ms)
                .map(|period| period.map(|it| it.0).unwrap_or_default()),
            snapshot_keep: self.snapshot_keep.map(|count| count.0),
            nvme_hosts: self.nvme_hosts.as_deref().map(Nqn::parse_all).transpose()?,
            prefer: self.prefer.map(Option::unwrap_or_default),
            copies: self.copies.map(|copies| copies.0),
        })
    }
}

/// Changes a volume's settings.
#[utoipa::path(patch, path = "/v1/volumes/{volume}", tag = "volumes", params(Volume),
    request_body = Settings, responses(Outcome),
)]
pub(super) async fn set_volume(
    change: Change,
    Volume { volume }: Volume,
    Json(settings): Json<Settings>,
) -> Result<Answer, Failure> {
    let set = VolumeChange::Set(settings.into_change()?);
    change.make(async move |it: &Command| it.change(&volume, set).await.map(Answer::done)).await
}
