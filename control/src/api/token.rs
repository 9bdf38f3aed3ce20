//! The bearer tokens. They are derived from the cluster's secret, so that whoever overhears one
//! still cannot pass for a relay or a native client.

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;
use tercet_fabric::Secret;

/// What a token opens.
#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    Everything,
    /// Only the paths that tell a proxy where to send clients.
    Readiness,
}

fn mac(secret: &Secret, scope: Scope) -> Hmac<Sha256> {
    // No handshake of the fabric signs a text that starts like these.
    let purpose = match scope {
        Scope::Everything => "api token",
        Scope::Readiness => "api readiness token",
    };
    let mac = Hmac::<Sha256>::new_from_slice(secret.as_ref()).expect("HMAC takes any key length");
    mac.chain_update(purpose)
}

pub fn token(secret: &Secret, scope: Scope) -> String {
    hex::encode(mac(secret, scope).finalize().into_bytes())
}

/// What this token opens, if anything. The comparison takes constant time.
pub(super) fn scope_of(secret: &Secret, token: &str) -> Option<Scope> {
    let tag = hex::decode(token).ok()?;
    let fits = |&scope: &Scope| mac(secret, scope).verify_slice(&tag).is_ok();
    [Scope::Everything, Scope::Readiness].into_iter().find(fits)
}
