//! The values that flags and config keys take, each with one parser for both.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use bytesize::ByteSize;
use humantime::DurationError;
use serde::de::{self, Deserialize, Deserializer, SeqAccess, Visitor};
use serde::{Serialize, Serializer};
use tercet_store::StoreKind;

use super::{
    CommonName, GrantName, HostNqn, HttpAddress, Iops, ListenAddress, MirrorAddress, NbdAddress,
    Network, NvmeAddress, ReplicaAddress, ServerAddress, SnapshotCount, SnapshotName, SnapshotPath,
    SnapshotPeriod,
};

const NAME_BYTES_MAX: usize = 128;
/// What a `cpu_set_t` can hold.
const CPUS_MAX: usize = 1024;

/// Takes a TOML string, a number or a list of numbers as the text that the flag would have.
struct AsText;

impl<'de> Visitor<'de> for AsText {
    type Value = String;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a string")
    }

    fn visit_str<E>(self, text: &str) -> Result<String, E> {
        Ok(text.into())
    }

    fn visit_i64<E>(self, number: i64) -> Result<String, E> {
        Ok(number.to_string())
    }

    fn visit_u64<E>(self, number: u64) -> Result<String, E> {
        Ok(number.to_string())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<String, A::Error> {
        let numbers = std::iter::from_fn(|| items.next_element::<i64>().transpose());
        let numbers = numbers.map(|number| number.map(|number| number.to_string()));
        Ok(numbers.collect::<Result<Vec<_>, _>>()?.join(","))
    }
}

macro_rules! deserialize_from_text {
    ($($method:ident: $($name:ty),+;)+) => {$($(
        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                $method(input)?.parse().map_err(de::Error::custom)
            }
        }
    )+)+};
}

fn string<'de, D: Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    String::deserialize(input)
}

/// For a value whose type belongs to another crate.
pub(super) fn from_text<'de, D: Deserializer<'de>, T: FromStr<Err = String>>(
    input: D,
) -> Result<T, D::Error> {
    string(input)?.parse().map_err(de::Error::custom)
}

fn string_or_numbers<'de, D: Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    input.deserialize_any(AsText)
}

deserialize_from_text! {
    string: VolumeName, Span, Poll, Store, ListenAddress, ReplicaAddress, NbdAddress, Network;
    string: HttpAddress, ServerAddress, NvmeAddress, HostNqn, ScrubPeriod, SnapshotName, SnapshotPeriod;
    string: MirrorAddress, SnapshotPath, GrantName, CommonName;
    string_or_numbers: Size, Rate, Cores, SnapshotCount, Iops;
}

/// Any text that can be part of a file's name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct VolumeName(String);

impl VolumeName {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// `NAME@SUFFIX`, with the name cut short if the whole would be too long.
    pub(crate) fn with_suffix(&self, suffix: &str) -> Self {
        let fits = |&end: &usize| self.0.is_char_boundary(end);
        let end = (0..NAME_BYTES_MAX - suffix.len()).rfind(fits).unwrap_or(0);
        Self(format!("{}@{suffix}", &self.0[..end]))
    }
}

impl FromStr for VolumeName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        parse_name("volume", NAME_BYTES_MAX, text).map(Self)
    }
}

/// The rule for the names of volumes and snapshots. Without a slash in either, `VOLUME/SNAPSHOT` can
/// mean only one thing.
pub(super) fn parse_name(kind: &str, bytes_max: usize, text: &str) -> Result<String, String> {
    if !(1..=bytes_max).contains(&text.len()) {
        Err(format!("a {kind}'s name has 1 to {bytes_max} bytes, not {}", text.len()))
    } else if text.starts_with('.') || text.contains(|c: char| c == '/' || c.is_control()) {
        Err(format!(
            "the {kind} name {text:?} starts with a dot, or has a slash or a control character"
        ))
    } else {
        Ok(text.into())
    }
}

impl fmt::Display for VolumeName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// Bytes. A lone K, M, G or T is binary, as it is to qemu-img and fio; KB, MB and so on are decimal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Size(pub u64);

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let binary =
            if text.ends_with(['K', 'k', 'M', 'm', 'G', 'g', 'T', 't']) { "iB" } else { "" };
        let size = format!("{text}{binary}").parse::<ByteSize>();
        size.map(|size| Self(size.0))
            .map_err(|_| format!("{text:?} is not a size such as 512MiB or 10G"))
    }
}

impl fmt::Display for Size {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        ByteSize(self.0).fmt(formatter)
    }
}

/// Bytes a second.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Rate(u64);

impl Rate {
    /// Below it, a repair would seem to hang.
    const MIN: u64 = 1 << 20;
    const MAX: u64 = 1 << 40;

    pub(crate) const fn of(bytes_per_second: u64) -> Self {
        assert!(Self::MIN <= bytes_per_second && bytes_per_second <= Self::MAX);
        Self(bytes_per_second)
    }

    pub fn bytes_per_second(self) -> u64 {
        self.0
    }
}

impl Default for Rate {
    fn default() -> Self {
        Self(512 << 20)
    }
}

impl FromStr for Rate {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let Size(bytes) = text.trim().strip_suffix("/s").unwrap_or(text).parse()?;
        (Self::MIN..=Self::MAX).contains(&bytes).then_some(Self(bytes)).ok_or_else(|| {
            format!(
                "a rate is from {} to {} a second, not {text}",
                Size(Self::MIN),
                Size(Self::MAX)
            )
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span(pub Duration);

impl FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let refuse = |cause| format!("{text:?} is not a time such as 200us or 30s: {cause}");
        // humantime panics if its sum of several terms overflows, so it gets one at a time.
        let (mut sum, mut rest) = (Duration::ZERO, text);
        loop {
            let after_number = rest.trim_start_matches(|it: char| !it.is_alphabetic());
            let next = after_number.trim_start_matches(|it: char| !it.is_ascii_digit());
            let term =
                humantime::parse_duration(&rest[..rest.len() - next.len()]).map_err(refuse)?;
            sum = sum.checked_add(term).ok_or_else(|| refuse(DurationError::NumberOverflow))?;
            if next.is_empty() {
                return Ok(Self(sum));
            }
            rest = next;
        }
    }
}

impl Serialize for Span {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        output.collect_str(&humantime::format_duration(self.0))
    }
}

/// The time from the end of one scrub to the start of the next, or `never`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ScrubPeriod(Option<Duration>);

impl ScrubPeriod {
    const DAY: Duration = Duration::from_secs(24 * 3600);
    const MIN: Duration = Duration::from_secs(1);
    const MAX: Duration = Self::DAY.saturating_mul(366);

    pub fn get(self) -> Option<Duration> {
        self.0
    }
}

impl Default for ScrubPeriod {
    fn default() -> Self {
        Self(Some(Self::DAY * 7))
    }
}

impl FromStr for ScrubPeriod {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse() {
            Ok(Span(period)) if (Self::MIN..=Self::MAX).contains(&period) => Ok(Self(Some(period))),
            _ if text == "never" => Ok(Self(None)),
            _ => {
                Err(format!("{text:?} is neither \"never\" nor a time from 1s to 366d, such as 7d"))
            }
        }
    }
}

impl Serialize for ScrubPeriod {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Some(period) => Span(period).serialize(output),
            None => output.serialize_str("never"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Cores {
    /// One unpinned core.
    Any,
    /// One core on each of these CPUs.
    Cpus(Vec<usize>),
}

impl FromStr for Cores {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text == "any" {
            return Ok(Self::Any);
        }
        let cpu = |number: &str| number.trim().parse().ok().filter(|&cpu: &usize| cpu < CPUS_MAX);
        let mut cpus = Vec::new();
        for item in text.split(',') {
            let (first, last) = item.split_once('-').unwrap_or((item, item));
            let range = cpu(first).zip(cpu(last)).filter(|(first, last)| first <= last);
            let (first, last) = range.ok_or_else(|| {
                format!(
                    "{text:?} is neither \"any\" nor a list of CPUs below {CPUS_MAX}, such as 2,4-7"
                )
            })?;
            for cpu in first..=last {
                if cpus.contains(&cpu) {
                    return Err(format!("CPU {cpu} is listed twice"));
                }
                cpus.push(cpu);
            }
        }
        Ok(Self::Cpus(cpus))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Poll {
    Busy,
    #[default]
    Adaptive,
}

impl FromStr for Poll {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "busy" => Ok(Self::Busy),
            "adaptive" => Ok(Self::Adaptive),
            _ => Err(format!("{text:?} is neither busy nor adaptive")),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Store(pub StoreKind);

impl FromStr for Store {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let kind = StoreKind::ALL.into_iter().find(|kind| kind.name() == text);
        kind.map(Self).ok_or_else(|| format!("{text:?} is none of auto, uring, mmap and threads"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_mean_what_they_mean_to_other_disk_tools() {
        for (text, bytes) in [
            ("4096", 4096),
            ("10G", 10 << 30),
            ("10 GiB", 10 << 30),
            ("256m", 256 << 20),
            ("1.5GiB", 3 << 29),
            ("10GB", 10_000_000_000),
        ] {
            assert_eq!(text.parse(), Ok(Size(bytes)), "{text}");
        }
        for text in ["", "G", "-1G", "ten", "1,5G", "1 000"] {
            assert!(text.parse::<Size>().unwrap_err().contains("not a size"), "{text}");
        }
    }

    #[test]
    fn a_time_is_the_sum_of_its_terms_unless_that_overflows() {
        for (text, micros) in
            [("0", 0), ("200us", 200), ("1.5 s", 1_500_000), ("1m 2s3µs", 62_000_003)]
        {
            assert_eq!(text.parse(), Ok(Span(Duration::from_micros(micros))), "{text}");
        }
        for text in ["", "5", "s", "1s 5", "1s,", "-1s", "18446744073709551615s 1000ms"] {
            assert!(text.parse::<Span>().unwrap_err().contains("not a time"), "{text}");
        }
    }

    #[test]
    fn a_scrub_period_has_limits_and_is_stored_as_it_is() {
        for text in ["1s", "7d", "366d", "never"] {
            let period: ScrubPeriod = text.parse().unwrap();
            let stored = serde_json::to_string(&period).unwrap();
            assert_eq!(serde_json::from_str::<ScrubPeriod>(&stored).unwrap(), period);
        }
        for text in ["", "0s", "999ms", "367d", "7", "off"] {
            assert!(text.parse::<ScrubPeriod>().unwrap_err().contains("1s to 366d"), "{text}");
        }
    }

    #[test]
    fn cpu_lists() {
        assert_eq!("0, 2-4".parse(), Ok(Cores::Cpus(vec![0, 2, 3, 4])));
        for text in ["", "1,1", "3-1", "0-99999999999", "all"] {
            text.parse::<Cores>().unwrap_err();
        }
    }

    #[test]
    fn a_name_cannot_leave_its_directory() {
        for text in ["", "..", "../x", "a/b", "a\nb", "a\0", &"x".repeat(129)] {
            text.parse::<VolumeName>().unwrap_err();
        }
        assert_eq!("données \"$1\"".parse::<VolumeName>().unwrap().as_str(), "données \"$1\"");
    }
}
