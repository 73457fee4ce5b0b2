//! Copies many regions of host memory.
#![expect(unsafe_code, reason = "frameworks hand over raw addresses")]

use crate::tensor::Region;

/// So much would not stay in the cache, and would push out what the next step needs.
const MIN_STREAMED_TOTAL_BYTES: usize = 8 << 20;

/// Each pair is a target and a source of the same length. They must be alive, and in no other use.
pub(crate) fn copy_all(pairs: &[(Region, Region)]) {
    let is_large = pairs.iter().map(|(target, _)| target.length).sum::<usize>() >= MIN_STREAMED_TOTAL_BYTES;
    for &(Region { address: to, length }, Region { address: from, .. }) in pairs {
        let (to, from) = (to as *mut u8, from as *const u8);
        let is_apart = to.addr().abs_diff(from.addr()) >= length;
        // SAFETY: the caller vouches for both regions.
        unsafe {
            let done = if is_large && is_apart { stream(to, from, length) } else { 0 };
            std::ptr::copy(from.add(done), to.add(done), length - done);
        }
    }
}

/// Copies whole cache lines past the cache, so that it need not read the target first. Returns how many
/// bytes that was.
#[cfg(target_arch = "x86_64")]
unsafe fn stream(to: *mut u8, from: *const u8, length: usize) -> usize {
    use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};

    const CACHE_LINE: usize = 64;
    const MIN_BYTES: usize = 4 << 10;
    if length < MIN_BYTES || !to.addr().is_multiple_of(CACHE_LINE) {
        return 0;
    }
    let bytes = length - length % CACHE_LINE;
    // SAFETY: all stays within both regions, the target is aligned, and the fence ends the stores.
    unsafe {
        for offset in (0..bytes).step_by(size_of::<__m128i>()) {
            _mm_stream_si128(to.add(offset).cast(), _mm_loadu_si128(from.add(offset).cast()));
        }
        _mm_sfence();
    }
    bytes
}

#[cfg(not(target_arch = "x86_64"))]
unsafe fn stream(_: *mut u8, _: *const u8, _: usize) -> usize {
    0
}
