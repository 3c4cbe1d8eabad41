//! The body of an hour's block: a column of series' numbers, and a column for each figure.
//!
//! Each column has the fewest whole bytes that fit its largest value. So a row is read without a branch, and one that a
//! filter leaves out is not read at all.

use std::collections::BTreeMap;

use tidegate_store::{Block, StoreError};

use crate::Totals;
use crate::format::{damaged, decode_block, encode};

const COLUMNS: usize = 8;
/// A value is read as a whole `u64`, so each column ends with this many spare bytes.
const PADDING: usize = size_of::<u64>();

pub(crate) struct HourBlock<'a> {
    len: usize,
    /// Each with its width in bytes, and the mask for that width.
    columns: [(&'a [u8], usize, u64); COLUMNS],
}

impl<'a> HourBlock<'a> {
    pub fn encode(sums: &BTreeMap<u32, Totals>) -> Vec<u8> {
        let row = |(series, totals): (&u32, &Totals)| {
            let Totals { calls, input_tokens, cached_tokens, output_tokens, nano_usd, estimated_nano_usd, .. } =
                *totals;
            // The sign goes in the lowest bit, so that a small loss takes few bytes.
            let saved = ((totals.saved_nano_usd << 1) ^ (totals.saved_nano_usd >> 63)) as u64;
            [u64::from(*series), calls, input_tokens, cached_tokens, output_tokens, nano_usd, estimated_nano_usd, saved]
        };
        let rows: Vec<_> = sums.iter().map(row).collect();
        let columns: [Vec<u8>; COLUMNS] = std::array::from_fn(|column| {
            let width = rows.iter().map(|row| row[column].bit_width().div_ceil(8)).max().unwrap_or(0) as usize;
            rows.iter().flat_map(|row| row[column].to_le_bytes().into_iter().take(width)).chain([0; PADDING]).collect()
        });
        encode(&(rows.len() as u32, columns))
    }

    /// A missing block has no rows.
    pub fn decode(block: &'a Option<Block>) -> Result<HourBlock<'a>, StoreError> {
        let (len, columns): (u32, [&[u8]; COLUMNS]) = decode_block(block)?;
        let len = len as usize;
        let columns = columns.map(|bytes| {
            let width = (bytes.len().saturating_sub(PADDING) / len.max(1)).min(PADDING);
            (bytes, width, u64::MAX.unbounded_shr(64 - 8 * width as u32))
        });
        let is_whole = len == 0 || columns.iter().all(|(bytes, width, _)| bytes.len() == len * width + PADDING);
        is_whole.then_some(HourBlock { len, columns }).ok_or_else(damaged)
    }

    /// The rows are in the order of their series' numbers.
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    fn value(&self, column: usize, row: usize) -> u64 {
        let (bytes, width, mask) = self.columns[column];
        bytes[row * width..].first_chunk().map_or(0, |bytes| u64::from_le_bytes(*bytes) & mask)
    }

    #[inline]
    pub fn series(&self, row: usize) -> u32 {
        self.value(0, row) as u32
    }

    #[inline]
    pub fn totals(&self, row: usize) -> Totals {
        let [calls, input_tokens, cached_tokens, output_tokens, nano_usd, estimated_nano_usd, saved] =
            std::array::from_fn(|figure| self.value(1 + figure, row));
        let saved_nano_usd = (saved >> 1) as i64 ^ -((saved & 1) as i64);
        Totals { calls, input_tokens, cached_tokens, output_tokens, nano_usd, estimated_nano_usd, saved_nano_usd }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_of_every_width_are_read_back_and_a_short_block_is_refused() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let shifts: [u32; 7] = std::array::from_fn(|_| random.u32(..=64));
            let mut row = |series| {
                let [calls, input_tokens, cached_tokens, output_tokens, nano_usd, estimated_nano_usd, _] =
                    shifts.map(|shift| random.u64(..).unbounded_shr(shift));
                let saved_nano_usd = random.i64(..).unbounded_shr(shifts[6]);
                (
                    series * 999,
                    Totals {
                        calls,
                        input_tokens,
                        cached_tokens,
                        output_tokens,
                        nano_usd,
                        estimated_nano_usd,
                        saved_nano_usd,
                    },
                )
            };
            let sums: BTreeMap<_, _> = (0..=shifts[0]).map(&mut row).collect();
            let mut block = Some(Block { through: 1, body: HourBlock::encode(&sums) });
            let read = HourBlock::decode(&block).unwrap();
            assert!((0..read.len()).map(|row| (read.series(row), read.totals(row))).eq(sums));
            block.as_mut().unwrap().body.pop();
            assert!(HourBlock::decode(&block).is_err());
        }
    }
}
