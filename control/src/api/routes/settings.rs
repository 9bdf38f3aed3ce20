//! Changes a volume's settings.

use anyhow::Result;
use axum::Json;
use serde::{Deserialize, Deserializer};
use utoipa::ToSchema;

use super::change::{Answer, Change, Outcome};
use super::values::{
    Copies, Iops, Nqn, Rate, ScrubPeriod, SnapshotCount, SnapshotPeriod, Span, Volume, parse,
    parse_networks,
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
    /// The NVMe hosts that it admits. With any, it is shut to the clients that it does not name.
    nvme_hosts: Option<Vec<Nqn>>,
    /// The networks whose clients it admits, as CIDR blocks. With any, it is shut likewise.
    allow: Option<Vec<String>>,
    /// Keeps it shut even while it names nobody. A grant sets this.
    private: Option<bool>,
    read_only: Option<bool>,
    /// Admits one writer at a time.
    single_writer: Option<bool>,
    /// The cap on its clients' requests. Null removes it.
    #[serde(default, deserialize_with = "present")]
    #[schema(value_type = Option<Iops>)]
    iops: Option<Option<Iops>>,
    /// The cap on the bytes that its clients read and write. Null removes it.
    #[serde(default, deserialize_with = "present")]
    #[schema(value_type = Option<Rate>)]
    bandwidth_bytes: Option<Option<Rate>>,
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

        let rate = |rate| or_empty(rate, |rate: Rate| rate.0.bytes_per_second().to_string());
        let scrub_every =
            self.scrub_every_ms.map(|it| it.map_or_else(|| parse("never"), |it| Ok(it.0)));
        Ok(SettingsChange {
            durability: self.durability,
            no_quorum_timeout: (self.no_quorum_timeout_ms)
                .map(|span| or_empty(span, |span| format!("{}ms", span.0.as_millis()))),
            recovery_grace: self.recovery_grace_ms.map(|span| config::Span(span.0)),
            repair_rate: self.repair_rate_bytes.map(|rate| rate.0),
            scrub_every: scrub_every.transpose()?,
            scrub_rate: self.scrub_rate_bytes.map(rate),
            snapshot_every: (self.snapshot_every_ms)
                .map(|period| period.map(|it| it.0).unwrap_or_default()),
            snapshot_keep: self.snapshot_keep.map(|count| count.0),
            nvme_hosts: self.nvme_hosts.as_deref().map(Nqn::parse_all).transpose()?,
            allow: self.allow.as_deref().map(parse_networks).transpose()?,
            private: self.private,
            read_only: self.read_only,
            single_writer: self.single_writer,
            iops: self.iops.map(|cap| or_empty(cap, |cap| cap.0.get().to_string())),
            bandwidth: self.bandwidth_bytes.map(rate),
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
