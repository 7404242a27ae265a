//! Checks an estimate of peak memory against what the process can allocate, before the memory is spent.

use std::alloc::{GlobalAlloc, Layout, System};

use crate::error::{Error, Result};

/// The memory limit of a Linux container, in cgroup v2 and v1. Exceeding it kills the process and fails no allocation.
const CGROUP_LIMIT_PATHS: [&str; 2] = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"];

/// Fails unless `byte_count` more bytes can be allocated. The message names the `operation` and the `repair`.
pub(crate) fn check_memory(byte_count: f64, operation: &str, repair: &str) -> Result<()> {
    if byte_count <= read_cgroup_limit() && can_allocate(byte_count as usize) {
        return Ok(());
    }
    let gigabytes = byte_count / 1e9;
    Err(Error::Input(format!(
        "{operation} needs about {gigabytes:.1} GB of memory, which is more than this process can allocate; {repair}"
    )))
}

fn read_cgroup_limit() -> f64 {
    let read_limit = |path: &&str| std::fs::read_to_string(path).ok()?.trim().parse().ok();
    CGROUP_LIMIT_PATHS.iter().find_map(read_limit).unwrap_or(f64::INFINITY)
}

/// Reserves the memory without touching it. The system allocator refuses a block that exceeds the address-space limit
/// or the machine's memory, whereas a custom global allocator may overcommit.
fn can_allocate(byte_count: usize) -> bool {
    let Ok(layout) = Layout::array::<u8>(byte_count.max(1)) else { return false };
    // SAFETY: the layout is not empty, and the block is freed with the layout that it was allocated with.
    unsafe {
        // The optimiser would otherwise remove the unused allocation, and assume that it succeeds.
        let block = std::hint::black_box(System.alloc(layout));
        if !block.is_null() {
            System.dealloc(block, layout);
        }
        !block.is_null()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_impossible_allocation_is_refused() {
        assert!(check_memory(1e6, "the test", "ask for less").is_ok());
        let message = check_memory(1e18, "the test", "ask for less").unwrap_err().to_string();
        assert!(message.starts_with("the test needs about 1000000000.0 GB") && message.ends_with("ask for less"));
    }
}
