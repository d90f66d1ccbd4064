//! Lists that are fetched from a URL, or read again at intervals.

mod client;
mod copies;
mod schedule;

pub use self::{
    client::{Download, RetryAfter, Validators, download},
    copies::{CopyRecord, FeedCopies},
    schedule::Schedule,
};
