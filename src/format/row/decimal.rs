//! Decimal columns: their limits, and their values as text and as bytes.

/// The most that Spark, Snowflake, DuckDB and Iceberg take. Such a number also fits an `i128`.
pub const MAX_PRECISION: u8 = 38;
/// It leaves 20 digits before the point, which hold any 64-bit integer.
pub const USUAL_SCALE: u8 = 18;

/// A number with no exponent, and `shown` of its `scale` digits after the point. The others must be zeros.
pub fn plain_text(unscaled: i128, scale: u8, shown: u8) -> String {
    let (sign, width) = (if unscaled < 0 { "-" } else { "" }, usize::from(scale) + 1);
    let digits = format!("{:0width$}", unscaled.unsigned_abs());
    let (whole, fraction) = digits.split_at(digits.len() - usize::from(scale));
    if shown == 0 { format!("{sign}{whole}") } else { format!("{sign}{whole}.{}", &fraction[..shown.into()]) }
}

/// The shortest big-endian two's complement, as Avro and Kafka Connect take it.
#[inline]
pub fn with_twos_complement<T>(unscaled: i128, take: impl FnOnce(&[u8]) -> T) -> T {
    let sign_bits = if unscaled < 0 { unscaled.leading_ones() } else { unscaled.leading_zeros() };
    take(&unscaled.to_be_bytes()[(sign_bits as usize - 1) / 8..])
}
