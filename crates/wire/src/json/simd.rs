//! Classifies JSON 64 bytes at a time. In each mask, bit N stands for byte N of the chunk.

use fearless_simd::prelude::*;
use fearless_simd::u8x64;

pub(crate) const CHUNK_BYTES: usize = 64;

const EVEN_BITS: u64 = u64::MAX / 3;

#[derive(Clone, Copy)]
pub(crate) struct Chunk<S: Simd>(pub u8x64<S>);

impl<S: Simd> Chunk<S> {
    /// The first 64 of `bytes`, padded with zeros.
    #[inline(always)]
    pub fn load(simd: S, bytes: &[u8]) -> Chunk<S> {
        if let Some(chunk) = bytes.first_chunk::<CHUNK_BYTES>() {
            return Chunk(u8x64::from_slice(simd, chunk));
        }
        let mut padded = [0; CHUNK_BYTES];
        padded[..bytes.len()].copy_from_slice(bytes);
        Chunk(u8x64::from_slice(simd, &padded))
    }

    #[inline(always)]
    pub fn equal(self, byte: u8) -> u64 {
        self.0.simd_eq(byte).to_bitmask()
    }

    #[inline(always)]
    pub fn within(self, first: u8, last: u8) -> u64 {
        (self.0 - first).simd_le(last - first).to_bitmask()
    }

    /// Sets bit 5 of each byte, which makes capitals lower case and square brackets curly.
    #[inline(always)]
    pub fn folded(self) -> Chunk<S> {
        Chunk(self.0 | 0x20)
    }
}

/// Finds the bytes that a backslash escapes, in consecutive chunks.
#[derive(Default)]
pub(crate) struct Escapes {
    /// 1 if the previous chunk ended with a backslash that escapes the next byte.
    carry: u64,
}

impl Escapes {
    #[inline(always)]
    pub fn escaped(&mut self, backslashes: u64) -> u64 {
        let runs = backslashes & !self.carry;
        // In a run of backslashes, every second one starts an escape. Adding a run's first bit clears the whole run,
        // which separates the runs that start at an even position from the others.
        let odd_runs = runs & runs.wrapping_add(runs & !(runs << 1) & EVEN_BITS);
        let escaping = (odd_runs & !EVEN_BITS) | (runs & !odd_runs & EVEN_BITS);
        escaping << 1 | std::mem::replace(&mut self.carry, escaping >> 63)
    }
}

/// A mask of the first `count` bytes.
#[inline(always)]
pub(crate) fn first_bits(count: usize) -> u64 {
    if count < CHUNK_BYTES { (1 << count) - 1 } else { u64::MAX }
}

/// The positions of the set bits, in order.
#[inline(always)]
pub(crate) fn positions(mut mask: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let position = (mask != 0).then(|| mask.trailing_zeros() as usize);
        mask &= mask.wrapping_sub(1);
        position
    })
}
