//! `limiter events`.

use anyhow::Result;
use clap::Args;

use super::{client::Client, output::Output};
use crate::api::protocol::{Event, Request};

#[derive(Debug, Args)]
pub struct EventsArgs {
    /// Begin with this many past events; the daemon remembers 1,000
    #[arg(long, short = 'n', value_name = "COUNT", default_value_t = 0)]
    recent: usize,
}

impl EventsArgs {
    pub fn run(self, client: Client, output: Output) -> Result<()> {
        let mut stream = client.follow(&Request::Events { recent: self.recent })?;
        loop {
            output.report(&stream.message::<Event>()?, |Event { time, kind, message, .. }| {
                format!("{time}  {kind:<9} {}", message.replace('\n', "\n    "))
            })?;
        }
    }
}
