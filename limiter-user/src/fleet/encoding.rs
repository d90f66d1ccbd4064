//! How values are written in the store: as JSON objects that say their [`Format`].

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::Format;

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    #[serde(default)]
    format: Format,
    #[serde(flatten)]
    value: T,
}

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(&Versioned { format: Format::CURRENT, value }).expect("plain data")
}

pub fn decode<T: DeserializeOwned>(bytes: impl AsRef<[u8]>) -> Option<T> {
    serde_json::from_slice(bytes.as_ref()).ok().map(|Versioned { value, .. }| value)
}

/// Says whether a value is from a later release, and so not this one's to replace.
pub fn is_later(bytes: impl AsRef<[u8]>) -> bool {
    #[derive(Deserialize)]
    struct Head {
        format: u32,
    }
    serde_json::from_slice(bytes.as_ref()).is_ok_and(|Head { format }| Format::try_from(format).is_err())
}
