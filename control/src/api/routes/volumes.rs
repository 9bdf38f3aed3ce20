//! Lists, creates, grows and deletes volumes.

use std::time::Duration;

use anyhow::Result;
use axum::Json;
use axum::extract::{Query, State};
use axum::response::Response;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::change::{Answer, Change, Outcome};
use super::json;
use super::values::{
    Address, Copies, Iops, Nqn, Rate, Size, SnapshotCount, SnapshotPeriod, Volume, parse,
    parse_networks,
};
use crate::admin::{self, ErrorCode, Refusal, Request, VolumeChange};
use crate::api::control::{Command, Control};
use crate::api::failure::Failure;
use crate::catalog::VolumeRecord;
use crate::config::{self, Durability, ReplicaAddress, VolumeName};
use crate::status::{self, VolumeStatus, schema};
use crate::support::refusal::{refusal, require};

/// How soon a request looks again at a creation that another has begun.
const CREATION_POLL: Duration = Duration::from_millis(50);

#[derive(Serialize, ToSchema)]
struct Volumes {
    volumes: Vec<VolumeStatus>,
}

/// Lists volumes.
#[utoipa::path(get, path = "/v1/volumes", tag = "volumes", params(status::Query), responses(
    (status = 200, description = "The volumes, in the order of `status`", body = Volumes),
))]
pub(super) async fn list_volumes(
    State(control): State<Control>,
    Query(query): Query<status::Query>,
) -> Result<Response, Failure> {
    let (status, listing) = control.status(query).await?;
    Ok(json(listing.encode_json(Volumes { volumes: status.volumes }).await?))
}

/// Shows a volume.
///
/// Only the relay that serves it lists its replicas. The others give its health in `cluster`.
#[utoipa::path(get, path = "/v1/volumes/{volume}", tag = "volumes", params(Volume), responses(
    (status = 200, description = "The volume", body = VolumeStatus),
))]
pub(super) async fn get_volume(
    State(control): State<Control>,
    Volume { volume }: Volume,
) -> Result<Json<VolumeStatus>, Failure> {
    let look = async move |parts: crate::observe::Parts| {
        parts.volume_status(&volume).ok_or_else(|| match parts.relay.find(&volume) {
            Err(error) => error,
            Ok(_) => refusal!(NoSuchVolume, "there is no volume named {volume}"),
        })
    };
    Ok(Json(control.look(look).await?))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct NewVolume {
    size_bytes: Size,
    /// `VOLUME/SNAPSHOT`. The volume gets that snapshot's bytes, and `size_bytes` must be its size.
    from: Option<String>,
    /// Where its copies go. With none, and no `copies`, the cluster chooses.
    #[serde(default)]
    replicas: Vec<Address>,
    copies: Option<Copies>,
    /// Reserves the whole size for each copy.
    #[serde(default)]
    thick: bool,
    /// The relay that is to serve it whenever that one runs.
    prefer: Option<String>,
    #[schema(value_type = Option<schema::Durability>)]
    durability: Option<Durability>,
    /// The NVMe hosts that it admits. With any, it is shut to the clients that it does not name.
    #[serde(default)]
    nvme_hosts: Vec<Nqn>,
    /// The networks whose clients it admits, as CIDR blocks. With any, it is shut likewise.
    #[serde(default)]
    allow: Vec<String>,
    /// Keeps it shut even while it names nobody.
    #[serde(default)]
    private: bool,
    #[serde(default)]
    read_only: bool,
    /// Admits one writer at a time.
    #[serde(default)]
    single_writer: bool,
    iops: Option<Iops>,
    bandwidth_bytes: Option<Rate>,
    /// How often a snapshot is taken. With none, there is no schedule.
    snapshot_every_ms: Option<SnapshotPeriod>,
    snapshot_keep: Option<SnapshotCount>,
}

impl NewVolume {
    fn addresses(&self) -> Result<Vec<ReplicaAddress>> {
        self.replicas.iter().map(Address::parse).collect()
    }

    fn request(&self, volume: &VolumeName) -> Result<Request> {
        let wanted = admin::NewVolume {
            volume: volume.clone(),
            replicas: self.addresses()?,
            copies: self.copies.map(|copies| copies.0),
            thick: self.thick,
            prefer: self.prefer.clone(),
            durability: self.durability,
            nvme_hosts: Nqn::parse_all(&self.nvme_hosts)?,
            allow: parse_networks(&self.allow)?,
            private: self.private,
            read_only: self.read_only,
            single_writer: self.single_writer,
            iops: self.iops.map(|cap| cap.0),
            bandwidth: self.bandwidth_bytes.map(|cap| cap.0),
            snapshot_every: self.snapshot_every_ms.map(|period| period.0),
            snapshot_keep: self.snapshot_keep.map(|count| count.0),
        };
        let size = config::Size(self.size_bytes.0);
        Ok(match &self.from {
            Some(from) => Request::Clone { from: parse(from)?, size: Some(size), wanted },
            None => Request::Create { size, wanted },
        })
    }

    /// The first field in which the volume is not what this asks for.
    fn difference(&self, record: &VolumeRecord) -> Result<Option<&'static str>> {
        let (addresses, settings) = (self.addresses()?, &record.settings);
        let has_replicas = addresses.len() == record.replicas.len()
            && record.addresses().all(|own| addresses.iter().any(|it| it.absolute() == *own));
        let inherits_hosts =
            self.from.is_some() && self.nvme_hosts.is_empty() && self.allow.is_empty();
        let agreements = [
            ("size_bytes", self.size_bytes.0 == record.size_bytes),
            ("replicas", addresses.is_empty() || has_replicas),
            ("copies", self.copies.is_none_or(|copies| Some(copies.0) == record.copies)),
            ("thick", self.thick == record.is_thick),
            ("prefer", self.prefer.is_none() || self.prefer == settings.prefer),
            ("durability", self.durability.is_none_or(|it| it == settings.durability)),
            ("from", self.from.is_none() || self.from == record.cloned_from),
            (
                "nvme_hosts",
                inherits_hosts || Nqn::parse_all(&self.nvme_hosts)? == settings.nvme_hosts,
            ),
            ("allow", inherits_hosts || parse_networks(&self.allow)? == settings.allow),
            ("private", !self.private || settings.private),
            ("read_only", self.read_only == settings.read_only),
            ("single_writer", self.single_writer == settings.single_writer),
            ("iops", self.iops.is_none_or(|cap| Some(cap.0) == settings.iops)),
            (
                "bandwidth_bytes",
                self.bandwidth_bytes.is_none_or(|cap| Some(cap.0) == settings.bandwidth),
            ),
            (
                "snapshot_every_ms",
                self.snapshot_every_ms.is_none_or(|it| it.0 == settings.snapshot_every),
            ),
            ("snapshot_keep", self.snapshot_keep.is_none_or(|it| it.0 == settings.snapshot_keep)),
        ];
        Ok(agreements.into_iter().find(|(_, agrees)| !agrees).map(|(field, _)| field))
    }
}

/// Creates a volume of zeros, or a clone of a snapshot.
///
/// If the volume exists and is as the request describes it, that is a success too.
#[utoipa::path(put, path = "/v1/volumes/{volume}", tag = "volumes", params(Volume),
    request_body = NewVolume,
    responses(Outcome, (status = 201, description = "The volume is created", body = Answer, links(
        ("delete" = (operation_id = "delete_volume",
            parameters(("volume" = "$request.path.volume"), ("id" = "$response.body#/id")))),
    ))),
)]
pub(super) async fn create_volume(
    change: Change,
    Volume { volume }: Volume,
    Json(wanted): Json<NewVolume>,
) -> Result<Answer, Failure> {
    change.make(async move |command: &Command| create(command, &volume, &wanted).await).await
}

async fn create(command: &Command, volume: &VolumeName, wanted: &NewVolume) -> Result<Answer> {
    let relay = &command.parts.relay;
    loop {
        match relay.find(volume) {
            Ok(record) if record.is_active() => {
                if let Some(field) = wanted.difference(&record)? {
                    return Err(refusal!(
                        VolumeExists,
                        "there is a volume named {volume} already, and its `{field}` differs"
                    ));
                }
                if record.clone_source().is_none() {
                    let message = format!("{volume} exists already");
                    return Ok(Answer::already_done(message).created(record.id.to_string()));
                }
            }
            Ok(_) => {}
            Err(error) if Refusal::of(&error).code != ErrorCode::NoSuchVolume => return Err(error),
            Err(_) => match command.carry_out(wanted.request(volume)?).await {
                Ok(message) => {
                    return Ok(Answer::done(message).created(relay.find(volume)?.id.to_string()));
                }
                Err(error) if Refusal::of(&error).code == ErrorCode::VolumeExists => {}
                Err(error) => return Err(error),
            },
        }
        // Another request is creating the volume, perhaps the one that this repeats. It may yet fail.
        require!(!command.caller.is_gone(), Interrupted, "{volume} is still being created");
        tokio::time::sleep(CREATION_POLL).await;
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Growth {
    size_bytes: Size,
}

/// Makes a volume at least this large.
#[utoipa::path(post, path = "/v1/volumes/{volume}/grow", tag = "volumes", params(Volume),
    request_body = Growth, responses(Outcome),
)]
pub(super) async fn grow_volume(
    change: Change,
    Volume { volume }: Volume,
    Json(Growth { size_bytes: Size(wanted) }): Json<Growth>,
) -> Result<Answer, Failure> {
    let work = async move |command: &Command| {
        let present = command.parts.volume_status(&volume).and_then(|status| status.size_bytes);
        if let Some(size) = present.filter(|&size| size >= wanted).map(config::Size) {
            return Ok(Answer::already_done(format!("{volume} has {size}, and never shrinks")));
        }
        command.change(&volume, VolumeChange::Grow(config::Size(wanted))).await.map(Answer::done)
    };
    change.make(work).await
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct Deletion {
    /// The volume's id, so that a late repeat spares a new volume of the same name.
    #[param(pattern = "^[0-9a-f]{32}$")]
    id: String,
    /// Deletes it even if it is not being served, so that no relay can know that it has no clients.
    #[serde(default)]
    force: bool,
}

/// Destroys a volume, with its data and its snapshots, on every replica.
///
/// If there is no volume of this name and id, that is a success too.
#[utoipa::path(
    delete,
    path = "/v1/volumes/{volume}",
    tag = "volumes",
    params(Volume, Deletion),
    responses(Outcome)
)]
pub(super) async fn delete_volume(
    change: Change,
    Volume { volume }: Volume,
    Query(Deletion { id, force }): Query<Deletion>,
) -> Result<Answer, Failure> {
    if id.len() != 32 || !id.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f')) {
        return Err(Failure::malformed(format!("{id:?} is not a volume's id of 32 hex digits")));
    }
    let work = async move |command: &Command| {
        let request = Request::Delete { volume, force, id: Some(id) };
        let (relay, deleted) = (&command.parts.relay, command.carry_out(request).await);
        // Without etcd's word, a volume that this relay does not know may still exist.
        require!(
            deleted.is_ok()
                || !relay.has_etcd()
                || (relay.is_etcd_connected() && relay.has_looked()),
            EtcdUnavailable,
            "a deletion needs etcd, which is away"
        );
        Answer::forgiving(deleted, ErrorCode::NoSuchVolume)
    };
    change.make(work).await
}
