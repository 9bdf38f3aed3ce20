//! A round trip to each replica, and to each endpoint of etcd.

use std::io::ErrorKind;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use tercet_fabric::{Address, Encryption, Error, Secrets};

use super::{Check, Finding, Needs};
use crate::config::{ReplicaAddress, VolumeName};
use crate::rpc::{Hello, ProbeReply, ReplicaRequest, survey};

/// Nearly the most that a handshake carries, and more than fits a packet at the usual MTU.
const ECHO_BYTES: usize = 3600;
const ECHO_TIMEOUT: Duration = Duration::from_secs(3);

const REPLICA: Check = Check("replica");
const VOLUME: Check = Check("volume");

/// What one replica said of each volume that it should have.
struct Answers {
    address: Address,
    surveys: Vec<(VolumeName, ProbeReply)>,
    finding: Finding,
}

pub(super) async fn examine(needs: &Needs<'_>) -> Vec<Finding> {
    let (replicas, etcd) =
        tokio::join!(examine_replicas(needs), super::etcd::examine(needs.config));
    replicas.into_iter().chain(etcd).collect()
}

async fn examine_replicas(needs: &Needs<'_>) -> Vec<Finding> {
    let mut replicas = Vec::<(Address, Vec<VolumeName>)>::new();
    let own = needs.config.fabric_listeners();
    for (volume, addresses) in &needs.volumes {
        for address in addresses {
            let ReplicaAddress::Fabric(address) = address else { continue };
            match replicas.iter_mut().find(|(known, _)| known == address) {
                Some((_, volumes)) => volumes.push(volume.clone()),
                None if own.contains(address) && !needs.is_running => {}
                None => replicas.push((address.clone(), vec![volume.clone()])),
            }
        }
    }
    if replicas.is_empty() {
        return Vec::new();
    }
    let secrets = match needs.config.read_secrets() {
        Ok(secrets) => secrets,
        Err(error) => {
            let fix = "copy the replicas' secret there, and run this as a user who may read it";
            return vec![REPLICA.error(format!("none was asked: {error:#}"), fix)];
        }
    };
    let asked = survey(&replicas, |(address, volumes)| {
        ask(address.clone(), volumes, &secrets, needs.config.encryption)
    });
    let mut answers: Vec<_> = asked.map(|(_, answers)| answers).collect().await;
    answers.sort_by_key(|answers| {
        replicas.iter().position(|(address, _)| *address == answers.address)
    });
    let conflicts: Vec<_> =
        needs.volumes.iter().filter_map(|(volume, _)| find_conflict(volume, &answers)).collect();
    answers.into_iter().map(|answers| answers.finding).chain(conflicts).collect()
}

async fn ask(
    address: Address,
    volumes: &[VolumeName],
    secrets: &Secrets,
    encryption: Encryption,
) -> Answers {
    let (mut surveys, mut fastest, mut is_encrypted) = (Vec::new(), Duration::MAX, false);
    for volume in volumes {
        let hello = Hello::new(volume, ReplicaRequest::Probe);
        let start = Instant::now();
        let survey = hello.send(&address, secrets, encryption).await.and_then(|offer| {
            is_encrypted = offer.is_encrypted();
            serde_json::from_slice::<ProbeReply>(offer.reply())
                .map_err(|_| Error::Malformed("a malformed reply"))
        });
        fastest = fastest.min(start.elapsed());
        match survey {
            Ok(survey) => surveys.push((volume.clone(), survey)),
            Err(error) => {
                let finding =
                    REPLICA.error(format!("{address}: {error}"), fix_for(&address, &error));
                return Answers { address, surveys, finding };
            }
        }
    }
    let echo = Hello::new(&volumes[0], ReplicaRequest::Echo(" ".repeat(ECHO_BYTES)));
    if tokio::time::timeout(ECHO_TIMEOUT + 10 * fastest, echo.send(&address, secrets, encryption))
        .await
        .is_err()
    {
        let finding = REPLICA.error(
            format!("{address}: it answers small messages, but the path drops large packets"),
            "give both hosts and every switch between them the same MTU",
        );
        return Answers { address, surveys, finding };
    }
    let held = surveys.iter().filter(|(_, survey)| survey.copy.is_some()).count();
    let handshake = if is_encrypted { "encrypted handshake" } else { "handshake" };
    let finding = REPLICA.ok(format!(
        "{address}: the {handshake} and an answer took {fastest:.1?}; volumes held: {held} of {}",
        surveys.len()
    ));
    Answers { address, surveys, finding }
}

fn fix_for(address: &Address, error: &Error) -> &'static str {
    match (error, address) {
        (Error::Rejected(reason) | Error::Refused(reason), _)
            if reason.contains("wrong secret") =>
        {
            "copy one secret file to every host, and name it in `secret_file`"
        }
        (Error::Rejected(reason), _) if reason.contains("wrong version") => {
            "install the same version of tercet on both hosts"
        }
        (Error::Rejected(_) | Error::Malformed(_) | Error::Closed, _) => {
            "check that this is a replica's `listen` address, and read that replica's log"
        }
        (Error::Timeout(step), _) if step.contains("resolving") => {
            "check the name servers in /etc/resolv.conf"
        }
        (Error::Timeout(_), _) => "see whether its process is frozen, or its disk hangs",
        (Error::Io { action, .. }, _) if action.contains("resolving") => {
            "correct the name, or add it to DNS or /etc/hosts"
        }
        (Error::Io { cause, .. }, _) if cause.kind() == ErrorKind::ConnectionRefused => {
            "start the replica there, and compare this address with its `listen`"
        }
        (_, Address::Shm(_)) => "start the replica, and run this as its user",
        (_, Address::Tcp(_)) => {
            "check that the host is up, and that routes and firewalls pass the port"
        }
        (_, Address::Rdma(_)) => {
            "start the replica, give its card's IP address, and try `rping` between the hosts"
        }
    }
}

fn find_conflict(volume: &VolumeName, answers: &[Answers]) -> Option<Finding> {
    let mut seen = Vec::<(&Address, &ProbeReply)>::new();
    for Answers { address, surveys, .. } in answers {
        let Some((_, survey)) = surveys.iter().find(|(name, _)| name == volume) else { continue };
        if let Some((duplicate, _)) = seen.iter().find(|(_, other)| other.host == survey.host) {
            let found = format!("{volume}: {duplicate} and {address} are the same replica");
            return Some(VOLUME.error(found, "list each replica once"));
        }
        seen.push((address, survey));
    }
    let id = ProbeReply::volume;
    seen.iter().any(|(_, survey)| id(survey) != id(seen[0].1)).then(|| {
        let describe = |(address, survey): &(&Address, &ProbeReply)| {
            format!(
                "{address} holds {}",
                id(survey).map_or_else(|| "none".into(), |id| id.to_string())
            )
        };
        VOLUME.error(
            format!("{volume}: {}", seen.iter().map(describe).collect::<Vec<_>>().join(", ")),
            "check the addresses, and that the disks are mounted; for a disk that is lost, \
             `tercet member replace`",
        )
    })
}
