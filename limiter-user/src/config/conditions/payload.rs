//! The `payload` and `payload_offset` keys.

use std::fmt;

use limiter_ebpf::net::packet::MAX_PAYLOAD_READ;

use crate::{
    config::{Problem, key, section::Section},
    types::{Parsed, text::quoted, units},
};

const MAX_BYTES: usize = 64;
const MAX_OFFSET: u64 = 9000;
const _: () = assert!(MAX_OFFSET as usize + MAX_BYTES + 8 <= MAX_PAYLOAD_READ);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Payload {
    pub offset: u16,
    /// `None` is any byte, which must be there.
    pub bytes: Vec<Option<u8>>,
}

impl Payload {
    pub(super) fn read(section: &Section) -> Result<Option<Self>, Problem> {
        if section.has_number(key::PAYLOAD) {
            return Err(section.problem(key::PAYLOAD, "put the bytes in quotes, like \"ff ff ff ff 54\""));
        }
        match (section.get(key::PAYLOAD, bytes)?, section.get(key::PAYLOAD_OFFSET, units::count(0..=MAX_OFFSET))?) {
            (None, Some(_)) => Err(section.problem(key::PAYLOAD_OFFSET, "it needs a `payload`")),
            (bytes, offset) => Ok(bytes.map(|bytes| Self { offset: offset.unwrap_or(0) as u16, bytes })),
        }
    }

    /// Gives the least length of a payload that has these bytes.
    pub fn end(&self) -> u16 {
        self.offset + self.bytes.len() as u16
    }
}

/// Reads hexadecimal as tcpdump, Wireshark, iptables and C write it.
fn bytes(text: &str) -> Parsed<Vec<Option<u8>>> {
    let lower = text.to_lowercase().replace("\\x", " ");
    let mut bytes = Vec::new();
    for group in lower.split(|c: char| c.is_whitespace() || ":,|-".contains(c)) {
        let wrong = || format!("{} is not whole bytes in hexadecimal, like \"ff ff ?? 54\"", quoted(group));
        for pair in group.strip_prefix("0x").unwrap_or(group).as_bytes().chunks(2) {
            let digit = |at: usize| char::from(*pair.get(at)?).to_digit(16);
            let byte = digit(0).zip(digit(1)).map(|(high, low)| (high << 4 | low) as u8);
            bytes.push(if pair == b"??" { None } else { Some(byte.ok_or_else(wrong)?) });
        }
    }
    if !(1..=MAX_BYTES).contains(&bytes.len()) {
        return Err(format!("it has {} bytes, and can have 1 to {MAX_BYTES}", bytes.len()));
    }
    Ok(bytes)
}

impl fmt::Display for Payload {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        const SHOWN: usize = 12;
        for byte in self.bytes.iter().take(SHOWN) {
            formatter.write_str(&byte.map_or("??".into(), |byte| format!("{byte:02x}")))?;
        }
        formatter.write_str(if self.bytes.len() > SHOWN { "…" } else { "" })?;
        if self.offset == 0 { Ok(()) } else { write!(formatter, " at {}", self.offset) }
    }
}
