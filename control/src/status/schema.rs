//! The OpenAPI schemas of types that cannot derive one, mostly because the data plane defines them.

use serde::de::{self, DeserializeOwned, Deserializer, Visitor};
use utoipa::openapi::schema::{ObjectBuilder, OneOfBuilder, Type};
use utoipa::openapi::{RefOr, Schema};
use utoipa::{PartialSchema, ToSchema};

/// Notes the names that an enum would accept, in place of giving it one.
struct Variants<'a>(&'a mut &'static [&'static str]);

impl<'de> Deserializer<'de> for Variants<'_> {
    type Error = de::value::Error;

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Self::Error> {
        Err(de::Error::custom("there is no value"))
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Self::Error> {
        *self.0 = variants;
        self.deserialize_any(visitor)
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit
        unit_struct newtype_struct seq tuple tuple_struct map struct identifier ignored_any
    }
}

/// The words come from serde, so the description cannot fall behind the enum.
fn words<T: DeserializeOwned>() -> RefOr<Schema> {
    let mut variants: &[&str] = &[];
    _ = T::deserialize(Variants(&mut variants));
    ObjectBuilder::new()
        .schema_type(Type::String)
        .enum_values(Some(variants.iter().copied()))
        .into()
}

macro_rules! schemas {
    ($($name:ident = $schema:expr;)+) => {$(
        pub(crate) enum $name {}

        impl PartialSchema for $name {
            fn schema() -> RefOr<Schema> {
                $schema
            }
        }

        impl ToSchema for $name {}
    )+};
}

schemas! {
    CheckReason = words::<tercet_protocol::CheckReason>();
    Durability = words::<tercet_protocol::Durability>();
    ErrorCode = words::<crate::support::refusal::ErrorCode>();
    Maker = words::<tercet_protocol::Maker>();
    Outcome = words::<tercet_protocol::Outcome>();
    ReplicaState = words::<tercet_protocol::ReplicaState>();
    RequestKind = words::<tercet_protocol::RequestKind>();
    ReservationType = words::<tercet_protocol::ReservationType>();
    VolumeState = words::<tercet_protocol::VolumeState>();
    HardwareCount = OneOfBuilder::new()
        .item(u64::schema())
        .item(ObjectBuilder::new().schema_type(Type::String).enum_values(Some(["unavailable"])))
        .into();
}
