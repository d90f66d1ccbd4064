//! `limiter set` and `limiter unset`.

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;

use super::flags::{Misuse, duration};
use crate::{api::protocol::Request, config::edit::Keys, types::error::Hinted};

#[derive(Debug, Args)]
#[command(after_help = "Keys that are not given stay as they are. The rule is saved to the configuration file.\n\n\
    Example:\n  sudo limiter set dns --match udp/53 --rate 100/s")]
pub struct SetArgs {
    #[command(flatten)]
    rule: Unset,
    #[command(flatten)]
    keys: Keys,
}

#[derive(Debug, Args)]
pub struct Unset {
    /// The rule's name
    name: String,
    /// Do not save the change, and undo it after this long
    #[arg(long = "for", value_name = "DURATION", value_parser = duration)]
    duration: Option<Duration>,
}

impl SetArgs {
    pub fn request(self) -> Result<Request> {
        ensure!(
            self.keys != Keys::default(),
            Misuse(Hinted::new("there is nothing to set").fix("give a rule flag, such as --rate 100/s"))
        );
        Ok(Request::Set { name: self.rule.name, keys: self.keys, duration: self.rule.duration })
    }
}

impl Unset {
    pub fn request(self) -> Request {
        Request::Unset { name: self.name, duration: self.duration }
    }
}
