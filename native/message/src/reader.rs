//! Splits MessagePack into tokens, and checks a whole message without building anything.

use gpu_mat_core::{Error, Reason, Result};
use rmp::{Marker, decode};

use super::format::{BAD_KEY, HANDLE, Limit, TUPLE};

/// A value, or the header of a list or a map.
#[allow(missing_docs)]
pub enum Token<'a> {
    Nil,
    Bool(bool),
    Signed(i64),
    Unsigned(u64),
    Float(f64),
    /// UTF-8, if `scan` has passed the message.
    Text(&'a [u8]),
    Bytes(&'a [u8]),
    Handle(&'a [u8]),
    List(usize),
    Map(usize),
    /// Its length, and a reader of its items.
    Tuple(usize, Reader<'a>),
}

/// The bytes that have not been read yet.
pub struct Reader<'a>(pub &'a [u8]);

/// The text, if the bytes are UTF-8.
#[inline]
pub fn text(bytes: &[u8]) -> Option<&str> {
    simdutf8::basic::from_utf8(bytes).ok()
}

/// The error for a map that a language cannot hold.
pub fn duplicate_key() -> Error {
    invalid("a map has the same key twice")
}

#[cold]
fn invalid(why: impl AsRef<str>) -> Error {
    Reason::InvalidMessage.because(format!("cannot read the message: {}", why.as_ref()))
}

fn cut_short<E>(_: E) -> Error {
    invalid("it ends in the middle of a value")
}

fn bad_tuple<E>(_: E) -> Error {
    invalid("a tuple does not hold one array")
}

impl<'a> Reader<'a> {
    /// Reads the next one.
    #[inline(always)]
    pub fn token(&mut self) -> Result<Token<'a>> {
        // Long messages are made of these, and `rmp` would take a call for each.
        let (token, len) = match *self.0 {
            [0xcb, a, b, c, d, e, f, g, h, ..] => {
                (Token::Float(f64::from_be_bytes([a, b, c, d, e, f, g, h])), 9)
            }
            [number @ ..0x80, ..] => (Token::Signed(number.into()), 1),
            [0xcc, number, ..] => (Token::Signed(number.into()), 2),
            [0xcd, a, b, ..] => (Token::Signed(u16::from_be_bytes([a, b]).into()), 3),
            [marker @ 0x80..0x90, ..] => (Token::Map(usize::from(marker & 15)), 1),
            [marker @ 0x90..0xa0, ..] => (Token::List(usize::from(marker & 15)), 1),
            [marker @ 0xa0..0xc0, ref rest @ ..] if rest.len() >= usize::from(marker & 31) => {
                (Token::Text(&rest[..usize::from(marker & 31)]), 1 + usize::from(marker & 31))
            }
            _ => return self.any_token(),
        };
        self.0 = &self.0[len..];
        Ok(token)
    }

    fn any_token(&mut self) -> Result<Token<'a>> {
        use Marker::*;
        let input = &mut self.0;
        Ok(match Marker::from_u8(*input.first().ok_or(()).map_err(cut_short)?) {
            Null => decode::read_nil(input).map(|()| Token::Nil).map_err(cut_short)?,
            True | False => Token::Bool(decode::read_bool(input).map_err(cut_short)?),
            U64 => Token::Unsigned(decode::read_u64(input).map_err(cut_short)?),
            FixPos(_) | FixNeg(_) | U8 | U16 | U32 | I8 | I16 | I32 | I64 => {
                Token::Signed(decode::read_int(input).map_err(cut_short)?)
            }
            F32 => Token::Float(decode::read_f32(input).map_err(cut_short)?.into()),
            F64 => Token::Float(decode::read_f64(input).map_err(cut_short)?),
            FixStr(_) | Str8 | Str16 | Str32 => {
                let len = decode::read_str_len(input).map_err(cut_short)?;
                Token::Text(self.take(len)?)
            }
            Bin8 | Bin16 | Bin32 => {
                let len = decode::read_bin_len(input).map_err(cut_short)?;
                Token::Bytes(self.take(len)?)
            }
            FixArray(_) | Array16 | Array32 => {
                Token::List(decode::read_array_len(input).map_err(cut_short)? as usize)
            }
            FixMap(_) | Map16 | Map32 => {
                Token::Map(decode::read_map_len(input).map_err(cut_short)? as usize)
            }
            FixExt1 | FixExt2 | FixExt4 | FixExt8 | FixExt16 | Ext8 | Ext16 | Ext32 => {
                let meta = decode::read_ext_meta(input).map_err(cut_short)?;
                let mut payload = self.take(meta.size)?;
                match meta.typeid {
                    HANDLE => Token::Handle(payload),
                    TUPLE => {
                        let len = decode::read_array_len(&mut payload).map_err(bad_tuple)?;
                        Token::Tuple(len as usize, Reader(payload))
                    }
                    other => {
                        return Err(invalid(format!("it has the unknown extension type {other}")));
                    }
                }
            }
            Reserved => return Err(invalid("it is not MessagePack")),
        })
    }

    #[inline]
    fn take(&mut self, len: u32) -> Result<&'a [u8]> {
        self.0.split_off(..len as usize).ok_or(()).map_err(cut_short)
    }
}

/// Checks a message's form and limits, and gives its handles in order. It does not check those.
pub fn scan(message: &[u8]) -> Result<Vec<&[u8]>> {
    scan_at_most(message, usize::MAX)
}

/// The same, but gives `WouldBlock` as soon as it is clear that there are more than `most` values.
pub fn scan_at_most(message: &[u8], most: usize) -> Result<Vec<&[u8]>> {
    Limit::Bytes.check(message.len()).map_err(invalid)?;
    let (mut scan, mut reader) = (Scan { values: 1, most, handles: Vec::new() }, Reader(message));
    scan.value(&mut reader, 0, false)?;
    match reader.0.len() {
        0 => Ok(scan.handles),
        extra => Err(invalid(format!("{extra} bytes follow its end"))),
    }
}

struct Scan<'a> {
    /// Includes the items that headers have announced, so a false length is refused at once.
    values: usize,
    most: usize,
    handles: Vec<&'a [u8]>,
}

impl<'a> Scan<'a> {
    #[inline(always)]
    fn value(&mut self, reader: &mut Reader<'a>, depth: usize, is_key: bool) -> Result<()> {
        match reader.token()? {
            Token::Handle(_) | Token::List(_) | Token::Map(_) if is_key => Err(invalid(BAD_KEY)),
            Token::Text(bytes) if !bytes.is_ascii() && text(bytes).is_none() => {
                Err(invalid("a string is not UTF-8"))
            }
            Token::Handle(bytes) => {
                self.handles.push(bytes);
                Ok(())
            }
            Token::List(len) => self.items(reader, len, depth, |_| false),
            Token::Map(len) => self.items(reader, 2 * len, depth, |index| index % 2 == 0),
            Token::Tuple(len, mut items) => {
                Limit::Tuple.check(len).map_err(invalid)?;
                self.items(&mut items, len, depth, |_| is_key)?;
                if items.0.is_empty() { Ok(()) } else { Err(bad_tuple(())) }
            }
            _ => Ok(()),
        }
    }

    fn items(
        &mut self,
        reader: &mut Reader<'a>,
        len: usize,
        depth: usize,
        is_key: impl Fn(usize) -> bool,
    ) -> Result<()> {
        Limit::Depth.check(depth + 1).map_err(invalid)?;
        if len > reader.0.len() {
            return Err(cut_short(()));
        }
        self.values += len;
        Limit::Values.check(self.values).map_err(invalid)?;
        if self.values > self.most {
            return Err(Reason::WouldBlock.because("the message has many values"));
        }
        (0..len).try_for_each(|index| self.value(reader, depth + 1, is_key(index)))
    }
}
