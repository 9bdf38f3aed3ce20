//! Promotion and the way back, by the commands of the runbook for a lost site.

use super::{BLOCK, Site, last_transfer};
use crate::clones::snapshots_of;
use crate::support::{MIB, assert_contains, noise};

const RUNBOOKS: &str = include_str!("../../../docs/runbooks.md");

/// Runs one block of the runbook. A comment says at which site the lines after it run.
#[track_caller]
fn follow(step: usize, first: &Site, far: &Site) {
    let section = RUNBOOKS.split("\n## ").find(|section| section.starts_with("Site lost")).unwrap();
    let blocks: Vec<_> =
        section.split("```").filter_map(|part| part.strip_prefix("sh\n")).collect();
    assert_eq!(blocks.len(), 3);
    let mut site = None;
    for line in blocks[step].lines() {
        match line.strip_prefix("# At the ") {
            Some(place) => site = Some(if place.starts_with("far site") { far } else { first }),
            None => {
                let words = line.strip_prefix("tercet ").unwrap().strip_suffix(" --dir D").unwrap();
                let words = words.replace("--volume V", "--volume vol0");
                let words = words.replace("tcp:FIRST:7700", &first.address);
                site.unwrap().order(&words.replace("tcp:FAR:7700", &far.address));
            }
        }
    }
}

#[test]
fn the_runbook_for_a_lost_site_promotes_a_whole_moment_and_goes_back_with_only_the_changes() {
    let (mut first, mut far) = (Site::start("16MiB"), Site::start("1MiB"));
    let mut expected = noise(1, 16 * MIB);
    first.write("vol0", 0, &expected);
    let add = format!("mirror add --to {} --max-lag 1h", far.address);
    first.order(&format!("{add} --overwrite"));
    first.order("mirror sync");

    // The site is lost in the middle of a transfer, which has also made the volume grow.
    first.order("volume grow --size 17MiB");
    let mut unsent = [&expected[..], &noise(2, MIB)].concat();
    unsent[..6 * MIB].copy_from_slice(&noise(3, 6 * MIB));
    first.write("vol0", 0, &unsent[..6 * MIB]);
    first.write("vol0", 16 * MIB, &unsent[16 * MIB..]);
    first.order(&format!("{add} --rate 1MiB"));
    far.await_offset("vol0", MIB / 2);
    first.tercet.kill();
    far.assert_holds("vol0", &expected);
    follow(0, &first, &far);
    expected.resize(17 * MIB, 0);
    far.assert_holds("vol0", &expected);
    expected[10 * MIB..][..BLOCK].fill(1);
    far.write("vol0", 10 * MIB, &[1; BLOCK]);

    far.restart();
    first.restart();
    first.await_error("vol0", "has been promoted");
    first.refuses(&add, "needs-confirmation", "has been promoted");
    far.assert_holds("vol0", &expected);
    let back = format!("mirror add --to {}", first.address);
    far.refuses(&back, "needs-confirmation", "7.0 MiB of vol0 have been written since");
    first.assert_holds("vol0", &unsent);

    follow(1, &first, &far);
    first.assert_holds("vol0", &expected);
    first.assert_read_only("vol0");
    let sent = far.mirror("vol0")["link_bytes"].as_u64().unwrap() as usize;
    assert!(sent < 6 * MIB, "{sent}");
    let kept = snapshots_of(&first.dir, "vol0").remove(0);
    assert_contains(&kept, "before-mirror-");
    first.assert_holds(&format!("vol0/{kept}"), &unsent);

    expected[..BLOCK].fill(2);
    far.write("vol0", 0, &[2; BLOCK]);
    let link_bytes = || first.mirror("vol0")["link_bytes"].as_u64().unwrap() as usize;
    let before = link_bytes();
    follow(2, &first, &far);
    first.assert_holds("vol0", &expected);
    first.order("mirror sync");
    expected[BLOCK..2 * BLOCK].copy_from_slice(&noise(4, BLOCK));
    first.write("vol0", BLOCK, &noise(4, BLOCK));
    first.order("mirror sync");
    assert_eq!(last_transfer(&first.mirror("vol0"))[0], BLOCK);
    assert!(link_bytes() - before < 4 * BLOCK);
    far.assert_holds("vol0", &expected);
    far.assert_read_only("vol0");
}
