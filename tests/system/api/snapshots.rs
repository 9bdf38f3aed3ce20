//! The paths of snapshots, and their repeats.

use serde_json::{Value, json};

use super::{encoded, up};
use crate::support::nbd::Client;
use crate::support::scratch::Scratch;
use crate::support::{MIB, until};

#[test]
fn a_snapshot_is_taken_rolled_back_to_and_deleted_however_often_that_is_asked() {
    let scratch = Scratch::in_memory();
    let (_tercet, api) = up(&scratch);
    let (name, connect) = ("Monday's \"?#%", || Client::connect(&scratch.path("up/nbd.sock")));
    let path = format!("/v1/volumes/vol0/snapshots/{}", encoded(name));
    let list = || api.get("/v1/volumes/vol0/snapshots")["snapshots"].take();
    let mut client = connect();
    for (byte, was_done) in [(1, false), (2, true)] {
        client.write(0, &[byte; 4096]);
        assert_eq!(api.was_done(&format!("PUT {path}"), Value::Null), was_done);
    }
    let taken = until("the space that it holds", || {
        Some(list()[0].take()).filter(|taken| taken["held_bytes"] == 4096)
    });
    assert_eq!((&taken["name"], &taken["size_bytes"]), (&json!(name), &json!(MIB)));

    let id = &taken["id"];
    let roll_back = format!("POST {path}/rollback?id={id}");
    api.refuses(409, "in-use", &roll_back, Value::Null);
    drop(client);
    until("the client to leave", || {
        (api.get("/v1/volumes/vol0/clients")["clients"] == json!([])).then_some(())
    });
    (0..2).for_each(|_| _ = api.expect(200, &roll_back, Value::Null));
    assert_eq!(connect().read(0, 4096), [1; 4096]);

    let delete = format!("DELETE {path}?id={id}");
    assert_eq!([(); 2].map(|()| api.was_done(&delete, Value::Null)), [false, true]);
    assert!(!api.was_done(&format!("PUT {path}"), Value::Null));
    assert!(api.was_done(&delete, Value::Null));
    api.refuses(404, "no-such-snapshot", &roll_back, Value::Null);
    assert_eq!(list()[0]["name"], name);
    api.refuses(404, "invalid-argument", "PUT /v1/volumes/vol0/snapshots/a%2Fb", Value::Null);
    api.refuses(404, "no-such-volume", "DELETE /v1/volumes/db/snapshots/a?id=1", Value::Null);
}

#[test]
fn a_schedule_of_snapshots_is_a_setting_of_the_api_too() {
    let scratch = Scratch::in_memory();
    let (_tercet, api) = up(&scratch);
    let schedule = || {
        let snapshots = api.get("/v1/volumes/db")["snapshots"].take();
        json!([snapshots["every_ms"], snapshots["keep"]])
    };
    let (create, set) = ("PUT /v1/volumes/db", "PATCH /v1/volumes/db");
    let spec =
        |keep| json!({"size_bytes": MIB, "snapshot_every_ms": 60_000, "snapshot_keep": keep});
    api.expect(201, create, spec(3));
    assert!(api.was_done(create, spec(3)));
    api.refuses(409, "volume-exists", create, spec(4));
    assert_eq!(schedule(), json!([60_000, 3]));
    api.expect(200, set, json!({"snapshot_keep": 500}));
    api.refuses(400, "invalid-argument", set, json!({"snapshot_keep": 501}));
    assert_eq!(schedule(), json!([60_000, 500]));
    api.expect(200, set, json!({"snapshot_every_ms": null}));
    assert_eq!(schedule(), json!([null, 500]));
}
