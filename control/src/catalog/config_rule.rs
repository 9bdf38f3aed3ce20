//! The one rule for configs. A key that has changed since this directory's last start is applied like
//! a command, if the catalogue still holds the key's previous value. Otherwise it is reported.

use serde::{Deserialize, Serialize};

use super::{Replica, Settings, VolumeRecord};
use crate::config::{ReplicaAddress, VolumeConfig};
use crate::support::list;

/// What a config says of one volume, as far as it can change the catalogue.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct AppliedConfig {
    /// Absolute addresses.
    pub replicas: Vec<ReplicaAddress>,
    pub settings: Settings,
}

impl From<&VolumeConfig> for AppliedConfig {
    fn from(config: &VolumeConfig) -> Self {
        Self {
            replicas: config.replicas.iter().map(ReplicaAddress::absolute).collect(),
            settings: config.into(),
        }
    }
}

/// Returns a sentence for each change that it leaves out. With `takeover`, the operator says where the
/// members are, since another relay may have changed them.
pub(crate) fn apply_config(
    record: &mut VolumeRecord,
    before: &AppliedConfig,
    now: &AppliedConfig,
    takeover: bool,
) -> Vec<String> {
    let mut left_out = Vec::new();
    macro_rules! apply_keys {
        ($($key:ident),+) => {
            // No key can be added to the settings without a place here.
            let Settings { $($key),+ } = &now.settings;
            $(if *$key != before.settings.$key && *$key != record.settings.$key {
                if record.settings.$key == before.settings.$key {
                    record.settings.$key.clone_from($key);
                } else {
                    let held = serde_json::json!(record.settings.$key);
                    left_out.push(format!(
                        "`{}` stays {held}, which was not set by this config; to change it, run \
                         `tercet volume set`",
                        stringify!($key)
                    ));
                }
            })+
        };
    }
    apply_keys!(
        durability,
        no_quorum_timeout,
        recovery_grace,
        repair_rate,
        scrub_every,
        scrub_rate,
        snapshot_every,
        snapshot_keep,
        nvme_hosts,
        allow,
        private,
        read_only,
        single_writer,
        iops,
        bandwidth,
        prefer
    );
    if !move_members(record, &before.replicas, &now.replicas, takeover) {
        left_out.push(format!(
            "its replicas stay {}; a config can only say where a member has moved, and `tercet member` does the rest",
            list(record.addresses())
        ));
    }
    left_out
}

/// Returns false if the change does not pair each new address with an old one.
fn move_members(
    record: &mut VolumeRecord,
    before: &[ReplicaAddress],
    now: &[ReplicaAddress],
    takeover: bool,
) -> bool {
    let is_listed = |address: &ReplicaAddress| record.addresses().any(|listed| listed == address);
    let old: Vec<_> = before.iter().filter(|old| !now.contains(old) && is_listed(old)).collect();
    let new: Vec<_> = now.iter().filter(|new| !before.contains(new) && !is_listed(new)).collect();
    if takeover && before != now {
        let replica = |address: &ReplicaAddress| Replica {
            id: record.id_at(address),
            ..Replica::at(address)
        };
        record.replicas = now.iter().map(replica).collect();
        record.joining.take_if(|joining| !now.contains(joining));
        record.spare_copies.retain(|copy| !now.contains(&copy.address));
    } else if old.len() == new.len() {
        for (old, new) in old.into_iter().zip(new) {
            let replicas = record.replicas.iter_mut().map(|replica| &mut replica.address);
            replicas
                .chain(&mut record.joining)
                .filter(|address| *address == old)
                .for_each(|address| address.clone_from(new));
            record.spare_copies.retain(|copy| copy.address != *new);
        }
    } else {
        return false;
    }
    true
}

#[cfg(test)]
mod tests {
    use tercet_protocol::VolumeId;

    use super::*;
    use crate::catalog::Origin;
    use crate::config::Durability::{self, Always, Flush};
    use crate::rpc::Identity;

    fn config(hosts: &str, durability: Durability) -> AppliedConfig {
        let replicas = hosts.chars().map(|host| format!("tcp:{host}:1").parse().unwrap()).collect();
        AppliedConfig { replicas, settings: Settings { durability, ..Settings::default() } }
    }

    /// Returns what the record then says, and how many changes were left out.
    fn apply([held, before, now]: [AppliedConfig; 3], takeover: bool) -> (AppliedConfig, usize) {
        let (identity, name) =
            (Identity { id: VolumeId([1; 16]), size_bytes: 512 }, "db".parse().unwrap());
        let mut record =
            VolumeRecord::new(identity, name, Origin::Config, &held.replicas, held.settings);
        let left_out = apply_config(&mut record, &before, &now, takeover).len();
        (
            AppliedConfig {
                replicas: record.addresses().cloned().collect(),
                settings: record.settings,
            },
            left_out,
        )
    }

    #[test]
    fn a_config_moves_members_but_neither_drops_nor_adds_one() {
        for (lists, takeover, result, left_out) in [
            (["bcd", "abc", "abc"], false, "bcd", 0),
            (["bcd", "abc", "bcd"], false, "bcd", 0),
            (["abc", "abc", "xyz"], false, "xyz", 0),
            (["bcd", "abc", "xcd"], false, "xcd", 0),
            (["bcd", "abc", "xbc"], false, "bcd", 1),
            (["abc", "abc", "ab"], false, "abc", 1),
            (["abc", "abc", "abcd"], false, "abc", 1),
            (["bcd", "abc", "abc"], true, "bcd", 0),
            (["bcd", "abc", "de"], true, "de", 0),
        ] {
            let found = apply(lists.map(|hosts| config(hosts, Always)), takeover);
            assert_eq!(found, (config(result, Always), left_out), "{lists:?}");
        }
    }

    #[test]
    fn only_a_key_that_has_changed_is_applied_and_only_over_its_previous_value() {
        for (values, result) in [
            ([Always, Always, Flush], Flush),
            ([Always, Flush, Flush], Always),
            ([Flush, Flush, Always], Always),
        ] {
            assert_eq!(
                apply(values.map(|value| config("a", value)), false),
                (config("a", result), 0)
            );
        }
        let rates = ["1M", "2M", "3M"].map(|rate| {
            let mut config = config("a", Always);
            config.settings.repair_rate = rate.parse().unwrap();
            config
        });
        assert_eq!(apply(rates.clone(), false), (rates[0].clone(), 1));
    }
}
