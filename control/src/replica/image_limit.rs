//! How many images one process may keep.

use anyhow::{Result, ensure};
use tercet_store::IMAGES_MAX;

/// An image's files, its reserve of buffers, and its larger tables.
const MAPPINGS_PER_IMAGE: usize = 5;
/// For the program, its threads and its connections.
const OTHER_MAPPINGS: usize = 4096;

/// Fails if a process that keeps so many may not open another.
pub(super) fn check(images: usize) -> Result<()> {
    let mappings = std::fs::read_to_string("/proc/sys/vm/max_map_count").ok();
    check_against(images, mappings.and_then(|text| text.trim().parse().ok()))
}

/// A process that runs out of mappings can no longer allocate, and aborts.
fn check_against(images: usize, mappings: Option<usize>) -> Result<()> {
    ensure!(images < IMAGES_MAX, "the process keeps {IMAGES_MAX} images already");
    let needed = |images| OTHER_MAPPINGS + images * MAPPINGS_PER_IMAGE;
    ensure!(
        mappings.is_none_or(|mappings| needed(images + 1) <= mappings),
        "the process keeps {images} images already; for more, raise vm.max_map_count to {}",
        needed(IMAGES_MAX)
    );
    Ok(())
}

#[test]
fn the_kernels_limit_on_mappings_is_named_before_it_is_reached() {
    let refusal = |images, mappings| check_against(images, Some(mappings)).unwrap_err().to_string();
    check_against(12_285, Some(65_530)).unwrap();
    assert!(refusal(12_286, 65_530).ends_with("raise vm.max_map_count to 86016"));
    check_against(IMAGES_MAX - 1, Some(86_016)).unwrap();
    assert!(refusal(IMAGES_MAX, usize::MAX).ends_with("16384 images already"));
}
