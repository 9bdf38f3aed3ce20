//! The names of subsystems.

use tercet_checksum::checksum;

pub const DISCOVERY_NQN: &str = "nqn.2014-08.org.nvmexpress.discovery";
pub const NQN_BYTES_MAX: usize = 223;

const PREFIX: &str = "nqn.2026-12.io.tercet:";

/// To Linux a comma ends the name and starts another option, and nvme-cli trims spaces.
pub fn nqn_of(volume: &str) -> String {
    let escaped = volume.replace('%', "%25").replace(',', "%2C").replace(' ', "%20");
    let mut nqn = format!("{PREFIX}{escaped}");
    if nqn.len() > NQN_BYTES_MAX {
        // No name that is whole has this mark.
        let end = format!("%%{:08x}", checksum(volume.as_bytes()));
        while nqn.len() + end.len() > NQN_BYTES_MAX {
            nqn.pop();
        }
        nqn += &end;
    }
    nqn
}

/// The inverse of [`nqn_of`]. `None` for any other NQN, and for one that was cut short.
pub fn volume_in(nqn: &str) -> Option<String> {
    let escaped = nqn.strip_prefix(PREFIX)?;
    let volume = escaped.replace("%20", " ").replace("%2C", ",").replace("%25", "%");
    (nqn_of(&volume) == nqn).then_some(volume)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_stays_one_word_and_its_own() {
        assert_eq!(nqn_of("vol0"), "nqn.2026-12.io.tercet:vol0");
        assert_eq!(nqn_of("é,hostnqn=x %2C"), "nqn.2026-12.io.tercet:é%2Chostnqn=x%20%252C");
        let [one, other] = ["a", "b"].map(|end| nqn_of(&(",é".repeat(42) + end)));
        assert!(one != other && one.len() <= NQN_BYTES_MAX && !one.contains(','), "{one}");
    }

    #[test]
    fn only_a_whole_nqn_gives_its_name_back() {
        for name in ["vol0", "a b,c%d", "%20%2C%25%", "é"] {
            assert_eq!(volume_in(&nqn_of(name)).as_deref(), Some(name));
        }
        for nqn in [nqn_of(&"%".repeat(100)), format!("{PREFIX}a b"), DISCOVERY_NQN.into()] {
            assert_eq!(volume_in(&nqn), None, "{nqn}");
        }
    }
}
