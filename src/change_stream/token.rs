//! Reads a resume token, which alone says where an event lies in its commit.
//!
//! The token's `_data` is a KeyString in hex: the cluster time, the token's version, its type, the operation's index, a
//! flag, the collection's UUID, and then the document's key. Tokens sort as their events do.

use crate::event::Timestamp;
use crate::raw::Document;

const TIMESTAMP: u64 = 0x82;
const ZERO: u8 = 0x29;
/// It and the next three types are followed by one to four bytes, which hold twice the number.
const ONE_BYTE_NUMBER: u8 = 0x2b;
const UUID_PREFIX: &[u8] = b"5A1004";
/// The type of a token that names no event, and only says how far the server has read.
const HIGH_WATER_MARK: u32 = 0;

#[derive(Debug, Clone, Copy)]
pub struct ResumeToken<'a> {
    pub text: &'a [u8],
    pub time: Timestamp,
    pub names_event: bool,
    /// Among all operations of the commit, watched or not.
    pub index: u32,
    after_flag: &'a [u8],
}

impl<'a> ResumeToken<'a> {
    /// `None` if the token is not MongoDB's own.
    #[inline]
    pub fn parse(token: Document<'a>) -> Option<Self> {
        let text = token.get("_data").ok()??.as_text()?;
        let mut digits = Digits(text);
        digits.take(1).filter(|&kind| kind == TIMESTAMP)?;
        let time = Timestamp::from_bits(digits.take(8)?);
        let (_version, kind, index) = (digits.number()?, digits.number()?, digits.number()?);
        Some(Self { text, time, names_event: kind != HIGH_WATER_MARK, index, after_flag: digits.0.get(2..)? })
    }

    #[inline]
    pub fn of_event(event: Document<'a>) -> Option<Self> {
        Self::parse(event.get("_id").ok()??.as_document()?)
    }

    /// `None` for an event of a database.
    pub fn collection_uuid(self) -> Option<[u8; 16]> {
        hex::FromHex::from_hex(self.after_flag.strip_prefix(UUID_PREFIX)?.get(..32)?).ok()
    }
}

struct Digits<'a>(&'a [u8]);

impl Digits<'_> {
    /// A big-endian number of this many bytes.
    #[inline]
    fn take(&mut self, bytes: usize) -> Option<u64> {
        let digits;
        (digits, self.0) = self.0.split_at_checked(2 * bytes)?;
        digits
            .iter()
            .try_fold(0, |number, &digit| Some(number << 4 | u64::from(char::from(digit).to_digit(16)?)))
    }

    #[inline]
    fn number(&mut self) -> Option<u32> {
        match u8::try_from(self.take(1)?).ok()? {
            ZERO => Some(0),
            kind => {
                let bytes = kind.checked_sub(ONE_BYTE_NUMBER).filter(|&more| more < 4)? + 1;
                u32::try_from(self.take(bytes.into())? >> 1).ok()
            }
        }
    }
}
