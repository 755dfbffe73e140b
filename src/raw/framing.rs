//! The limits of BSON, and how its lengths and names are delimited.

/// The deepest nesting that is followed. It is the most that MongoDB's `maxBSONDepth` can be raised to.
pub const MAX_DEPTH: usize = 1000;
/// For a thread that follows it. A main thread usually has as much.
pub const STACK_BYTES: usize = 8 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    #[error("its BSON has a length that does not match its bytes")]
    Length,
    #[error("its BSON has a value of unknown type {0:#04x}")]
    Type(u8),
    #[error("its BSON is nested more than {MAX_DEPTH} levels deep")]
    Depth,
}

#[inline(always)]
pub(super) fn declared_length(bytes: &[u8]) -> Result<usize, Malformed> {
    let prefix = bytes.first_chunk().ok_or(Malformed::Length)?;
    usize::try_from(i32::from_le_bytes(*prefix)).map_err(|_| Malformed::Length)
}

#[inline(always)]
pub(super) fn split_at_nul(bytes: &[u8]) -> Result<(&[u8], &[u8]), Malformed> {
    let end = find_nul(bytes).ok_or(Malformed::Length)?;
    Ok((&bytes[..end], &bytes[end + 1..]))
}

/// A word at a time, and inline: most names are too short to pay for a call to `memchr`.
#[cfg_attr(not(debug_assertions), inline(always))]
fn find_nul(bytes: &[u8]) -> Option<usize> {
    const ONES: u64 = u64::from_ne_bytes([1; 8]);
    let mut rest = bytes;
    while let Some((word, after)) = rest.split_first_chunk() {
        let word = u64::from_le_bytes(*word);
        // The lowest bit that is set is the top one of the first zero byte.
        let zeros = word.wrapping_sub(ONES) & !word & ONES << 7;
        if zeros != 0 {
            return Some(bytes.len() - rest.len() + zeros.trailing_zeros() as usize / 8);
        }
        rest = after;
    }
    rest.iter().position(|&byte| byte == 0).map(|at| bytes.len() - rest.len() + at)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_first_nul_is_found_at_any_place_beside_any_byte() {
        for (length, filler) in (0..26).flat_map(|length| (1..=u8::MAX).map(move |filler| (length, filler))) {
            let mut bytes = vec![filler; length];
            assert_eq!(super::find_nul(&bytes), None);
            for place in (0..length).rev() {
                bytes[place] = 0;
                assert_eq!(super::find_nul(&bytes), Some(place));
            }
        }
    }
}
