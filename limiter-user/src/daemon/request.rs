//! Reads a request's line, in no more memory than its kind can need.

use anyhow::{Context, Result, ensure};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, BufReader},
    net::UnixStream,
};

use crate::api::protocol::MAX_REQUEST_BYTES;

const STEP: usize = 1 << 16;
/// This bounds all but lists of addresses, and is room for a fleet's rules with every byte escaped.
const MAX_PLAIN_BYTES: u64 = 16 << 20;

pub async fn line(stream: &mut UnixStream) -> Result<Vec<u8>> {
    let (mut line, mut reader) = (Vec::new(), BufReader::with_capacity(STEP, stream));
    loop {
        line.try_reserve(STEP).context("the daemon has no memory for so large a request")?;
        if (&mut reader).take(STEP as u64).read_until(b'\n', &mut line).await? == 0 || line.ends_with(b"\n") {
            return Ok(line);
        }
        let is_list = line.starts_with(br#"{"add_entries""#) || line.starts_with(br#"{"remove_entries""#);
        let most = if is_list { MAX_REQUEST_BYTES } else { MAX_PLAIN_BYTES };
        ensure!((line.len() as u64) < most, "the request is larger than the limit of {} MiB", most >> 20);
    }
}
