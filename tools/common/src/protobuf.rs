//! The wire format of Protocol Buffers: enough to walk a model without copying its weights.

use anyhow::{Context, Result, bail};

/// A message's fields, by number, in the order of the file.
#[derive(Default)]
pub struct Message<'a>(Vec<(u64, Field<'a>)>);

#[derive(Clone, Copy)]
enum Field<'a> {
    Varint(u64),
    /// A string, a message, packed numbers or a number of fixed width.
    Bytes(&'a [u8]),
}

const CUT_SHORT: &str = "it ends in the middle of a field";

fn varint(rest: &mut &[u8]) -> Result<u64> {
    let length = rest.iter().take(10).position(|byte| byte & 0x80 == 0).context(CUT_SHORT)? + 1;
    let bytes = rest.split_off(..length).context(CUT_SHORT)?;
    Ok(bytes.iter().rev().fold(0, |value, byte| value << 7 | u64::from(byte & 0x7f)))
}

impl<'a> Message<'a> {
    pub fn parse(mut rest: &'a [u8]) -> Result<Self> {
        let mut fields = Vec::new();
        while !rest.is_empty() {
            let key = varint(&mut rest)?;
            let length = match key & 7 {
                0 => {
                    fields.push((key >> 3, Field::Varint(varint(&mut rest)?)));
                    continue;
                }
                1 => 8,
                2 => usize::try_from(varint(&mut rest)?)?,
                5 => 4,
                _ => bail!("it is not in the Protocol Buffers format"),
            };
            fields.push((key >> 3, Field::Bytes(rest.split_off(..length).context(CUT_SHORT)?)));
        }
        Ok(Self(fields))
    }

    fn fields(&self, number: u64) -> impl Iterator<Item = Field<'a>> {
        self.0.iter().filter(move |field| field.0 == number).map(|field| field.1)
    }

    pub fn chunks(&self, number: u64) -> impl Iterator<Item = &'a [u8]> {
        self.fields(number).filter_map(|field| if let Field::Bytes(bytes) = field { Some(bytes) } else { None })
    }

    pub fn strings(&self, number: u64) -> impl Iterator<Item = String> {
        self.chunks(number).map(|bytes| String::from_utf8_lossy(bytes).into_owned())
    }

    pub fn string(&self, number: u64) -> String {
        self.strings(number).last().unwrap_or_default()
    }

    pub fn messages(&self, number: u64) -> Result<Vec<Self>> {
        self.chunks(number).map(Self::parse).collect()
    }

    /// A field that is one message. The format merges its occurrences; an absent one is empty.
    pub fn message(&self, number: u64) -> Result<Self> {
        Ok(Self(self.messages(number)?.into_iter().flat_map(|part| part.0).collect()))
    }

    /// Repeated integers, packed or not.
    pub fn integers(&self, number: u64) -> Result<Vec<i64>> {
        let mut values = Vec::new();
        for field in self.fields(number) {
            match field {
                Field::Varint(value) => values.push(value as i64),
                Field::Bytes(mut rest) => {
                    while !rest.is_empty() {
                        values.push(varint(&mut rest)? as i64);
                    }
                }
            }
        }
        Ok(values)
    }

    pub fn integer(&self, number: u64) -> Option<i64> {
        self.integers(number).ok()?.pop()
    }
}

/// A field that holds a string or a message.
pub fn encode(number: u64, contents: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for mut value in [number << 3 | 2, contents.len() as u64] {
        while value >= 0x80 {
            bytes.push(value as u8 | 0x80);
            value >>= 7;
        }
        bytes.push(value as u8);
    }
    bytes.extend(contents);
    bytes
}
