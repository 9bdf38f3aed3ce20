//! The values in requests. One that breaks its schema is malformed. One that fits its schema and
//! still cannot be used is refused as the commands refuse it.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Result, ensure};
use axum::extract::{FromRequestParts, Path};
use axum::http::StatusCode;
use axum::http::request::Parts;
use serde::Deserialize;
use serde_json::Number;
use utoipa::{IntoParams, ToSchema};

use crate::admin::ErrorCode;
use crate::api::failure::Failure;
use crate::config::{self, HostNqn, MEMBERS_MAX, ReplicaAddress, VolumeName, check_volume_size};

/// The volume that a path names.
#[derive(IntoParams)]
#[into_params(parameter_in = Path)]
pub(super) struct Volume {
    /// The volume's name, percent-encoded. It has 1 to 128 bytes, and no slash, control character
    /// or leading dot.
    #[param(value_type = String, example = "vol0")]
    pub volume: VolumeName,
}

impl<State: Send + Sync> FromRequestParts<State> for Volume {
    type Rejection = Failure;

    async fn from_request_parts(head: &mut Parts, state: &State) -> Result<Self, Failure> {
        Ok(Self { volume: name_in_path(head, state, "volume").await? })
    }
}

/// The path's segment for this parameter. Nothing has a name that breaks the rules for names.
pub(super) async fn name_in_path<T: FromStr<Err = String>>(
    head: &mut Parts,
    state: &(impl Send + Sync),
    parameter: &str,
) -> Result<T, Failure> {
    let path = Path::<HashMap<String, String>>::from_request_parts(head, state).await;
    let unusable =
        |cause: String| Failure::new(StatusCode::NOT_FOUND, ErrorCode::InvalidArgument, cause);
    path.map_err(Failure::malformed)?[parameter].parse().map_err(unusable)
}

pub(super) fn parse<T: FromStr<Err = String>>(text: &str) -> Result<T> {
    text.parse().map_err(ErrorCode::InvalidArgument.wrap())
}

/// `tcp:HOST:PORT`, `rdma:HOST:PORT`, `shm:PATH`, or a `local:DIR` that the relay's config lists.
#[derive(Deserialize, ToSchema)]
#[serde(try_from = "String")]
#[schema(pattern = "^(tcp|rdma|shm|local):")]
pub(super) struct Address(String);

impl TryFrom<String> for Address {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.split_once(':') {
            Some(("tcp" | "rdma" | "shm" | "local", _)) => Ok(Self(text)),
            _ => Err(format!("{text:?} starts with none of tcp:, rdma:, shm: and local:")),
        }
    }
}

impl Address {
    pub(super) fn parse(&self) -> Result<ReplicaAddress> {
        parse(&self.0)
    }
}

/// What an NVMe host calls itself.
#[derive(Deserialize, ToSchema)]
#[serde(try_from = "String")]
#[schema(pattern = r"^nqn\.")]
pub(super) struct Nqn(String);

impl TryFrom<String> for Nqn {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.starts_with("nqn.") {
            true => Ok(Self(text)),
            false => Err(format!("{text:?} is not an NQN, which starts with \"nqn.\"")),
        }
    }
}

impl Nqn {
    pub(super) fn parse(&self) -> Result<HostNqn> {
        parse(&self.0)
    }

    pub(super) fn parse_all(all: &[Self]) -> Result<Vec<HostNqn>> {
        all.iter().map(Self::parse).collect()
    }
}

/// Each is a CIDR block, or one address.
pub(super) fn parse_networks(all: &[String]) -> Result<Vec<config::Network>> {
    all.iter().map(|text| parse(text)).collect()
}

/// A number from 0 up. To JSON Schema 512.0 is an integer too, and some languages write it so.
#[derive(Deserialize)]
#[serde(try_from = "Number")]
pub(super) struct Whole(u64);

impl TryFrom<Number> for Whole {
    type Error = String;

    fn try_from(number: Number) -> Result<Self, String> {
        let exact = number.as_f64().filter(|&float| float == (float as u64) as f64);
        let whole = number.as_u64().or(exact.map(|float| float as u64));
        whole.map(Self).ok_or_else(|| format!("{number} is not a whole number from 0 up"))
    }
}

/// Defines a type that is made of a whole number, by a function that refuses what its schema does.
macro_rules! number {
    ($(#[$attribute:meta])+ $name:ident($inner:ty) = $convert:expr;) => {
        #[derive(Clone, Copy, Deserialize, ToSchema)]
        #[serde(try_from = "Whole")]
        $(#[$attribute])+
        pub(super) struct $name(pub $inner);

        impl TryFrom<Whole> for $name {
            type Error = anyhow::Error;

            fn try_from(Whole(number): Whole) -> Result<Self> {
                let convert: fn(u64) -> Result<$inner> = $convert;
                convert(number).map(Self)
            }
        }
    };
}

fn within(range: RangeInclusive<u64>, number: u64) -> Result<u64> {
    ensure!(range.contains(&number), "{number} is not from {} to {}", range.start(), range.end());
    Ok(number)
}

number! {
    /// A volume's size in bytes, up to 64 TiB.
    #[schema(minimum = 512, maximum = 70368744177664u64, multiple_of = 512)]
    Size(u64) = |bytes| check_volume_size(bytes).map(|()| bytes);
}

number! {
    /// Bytes a second, from 1 MiB to 1 TiB.
    #[schema(value_type = u64, minimum = 1048576, maximum = 1099511627776u64)]
    Rate(config::Rate) = |bytes| parse(&bytes.to_string());
}

number! {
    /// Requests a second.
    #[schema(value_type = u64, minimum = 10, maximum = 100000000)]
    Iops(config::Iops) = |count| parse(&count.to_string());
}

number! {
    /// How many copies the cluster places on its hosts, and keeps.
    #[schema(minimum = 1, maximum = 7)]
    Copies(usize) = |count| Ok(within(1..=MEMBERS_MAX as u64, count)? as usize);
}

number! {
    /// Milliseconds, up to 49 days.
    #[schema(value_type = u64, maximum = 4294967295u64)]
    Span(Duration) = |ms| within(0..=u32::MAX.into(), ms).map(Duration::from_millis);
}

number! {
    /// Milliseconds, from 1 s to 366 days.
    #[schema(value_type = u64, minimum = 1000, maximum = 31622400000u64)]
    ScrubPeriod(config::ScrubPeriod) = |ms| parse(&format!("{ms}ms"));
}

number! {
    /// Milliseconds, from 1 s to 366 days.
    #[schema(value_type = u64, minimum = 1000, maximum = 31622400000u64)]
    SnapshotPeriod(config::SnapshotPeriod) = |ms| parse(&format!("{ms}ms"));
}

number! {
    /// How many of the schedule's snapshots are kept.
    #[schema(value_type = u64, minimum = 1, maximum = 500)]
    SnapshotCount(config::SnapshotCount) = |count| parse(&count.to_string());
}

number! {
    /// Milliseconds, from 1 s to 30 days.
    #[schema(value_type = u64, minimum = 1000, maximum = 2592000000u64)]
    MaxLag(config::Span) = |ms| Ok(config::Span(Duration::from_millis(within(1000..=2_592_000_000, ms)?)));
}

/// Milliseconds since 1970, in a query.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "i64")]
pub(super) struct UnixMs(pub u64);

impl TryFrom<i64> for UnixMs {
    type Error = &'static str;

    fn try_from(ms: i64) -> Result<Self, Self::Error> {
        ms.try_into().map(Self).map_err(|_| "a time is not negative")
    }
}
