//! Exact decimal numbers, as BSON's decimal128 holds them.

/// `digits` times ten to the power of `exponent`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Decimal {
    pub digits: i128,
    pub exponent: i32,
}

impl Decimal {
    /// `None` for an infinity or NaN.
    pub fn of_decimal128(bytes: [u8; 16]) -> Option<Self> {
        const EXPONENT_BIAS: i32 = 6176;
        let bits = u128::from_le_bytes(bytes);
        let (digits, exponent) = match (bits >> 123) & 0b1111 {
            0b1111 => return None,
            // IEEE 754 reads a coefficient of more than 34 digits as zero, and in this form each has more.
            0b1100.. => (0, bits >> 111),
            _ => (bits & ((1 << 113) - 1), bits >> 113),
        };
        let digits = if digits < 10_u128.pow(34) { digits.cast_signed() } else { 0 };
        let exponent = (exponent & 0x3fff) as i32 - EXPONENT_BIAS;
        Some(Self { digits: if bits >> 127 == 1 { -digits } else { digits }, exponent })
    }

    /// The shortest number that reads back as this double, such as 0.1.
    pub fn of_double(number: f64) -> Option<Self> {
        Self::parse(zmij::Buffer::new().format(number))
    }

    /// Reads `-12.5` or `1.25E+3`.
    pub fn parse(text: &str) -> Option<Self> {
        let (number, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let exponent =
            i32::from(exponent.parse::<i16>().ok()?) - i32::from(i16::try_from(fraction.len()).ok()?);
        Some(Self { digits: [whole, fraction].concat().parse().ok()?, exponent })
    }

    /// The one form that all equal numbers share.
    pub fn normalized(mut self) -> Self {
        if self.digits == 0 {
            return Self { digits: 0, exponent: 0 };
        }
        while self.digits % 10 == 0 {
            (self.digits, self.exponent) = (self.digits / 10, self.exponent + 1);
        }
        self
    }

    /// How many digits it needs before the point, and after it.
    pub fn size(self) -> (u32, u32) {
        let Self { digits, exponent } = self.normalized();
        let count = digits.unsigned_abs().checked_ilog10().map_or(0, |log| log + 1);
        (count.saturating_add_signed(exponent), 0_u32.saturating_sub_signed(exponent))
    }

    /// Its digits with exactly `scale` of them after the point. `None` if that would round it, or pass `precision`.
    pub fn unscaled(self, precision: u8, scale: u8) -> Option<i128> {
        let fits_as_it_is = self.digits != 0 && self.exponent >= -i32::from(scale);
        let Self { digits, exponent } = if fits_as_it_is { self } else { self.normalized() };
        let factor = 10_i128.checked_pow(u32::try_from(exponent + i32::from(scale)).ok()?)?;
        digits.checked_mul(factor).filter(|it| it.unsigned_abs() < 10_u128.pow(precision.into()))
    }
}
