//! The names in a volume's grants, and the cap on its operations.

use std::fmt;
use std::str::FromStr;

use serde::Serialize;

use super::values::parse_name;

const GRANT_NAME_BYTES_MAX: usize = 64;
/// X.509 allows 64 characters.
const COMMON_NAME_BYTES_MAX: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct GrantName(String);

impl FromStr for GrantName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        parse_name("grant", GRANT_NAME_BYTES_MAX, text).map(Self)
    }
}

impl fmt::Display for GrantName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// The CN in the subject of a client's certificate.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct CommonName(pub(crate) String);

impl FromStr for CommonName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if !(1..=COMMON_NAME_BYTES_MAX).contains(&text.len()) || text.contains(char::is_control) {
            Err(format!(
                "a common name has 1 to {COMMON_NAME_BYTES_MAX} bytes, and no control character"
            ))
        } else if text.trim_start_matches('/').replace(' ', "").starts_with("CN=") {
            Err(format!("{text:?} looks like a whole subject; give only what follows CN="))
        } else {
            Ok(Self(text.into()))
        }
    }
}

/// Requests a second.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Iops(u32);

impl Iops {
    const MIN: u32 = 10;
    const MAX: u32 = 100_000_000;

    pub fn get(self) -> u32 {
        self.0
    }
}

impl FromStr for Iops {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let range = Self::MIN..=Self::MAX;
        text.trim().parse().ok().filter(|count| range.contains(count)).map(Self).ok_or_else(|| {
            format!("a cap is from {} to {} requests a second, not {text:?}", Self::MIN, Self::MAX)
        })
    }
}
