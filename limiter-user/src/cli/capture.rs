//! `limiter capture`.

use std::{
    io::{self, IsTerminal, Write},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use clap::Args;
use limiter_ebpf::abi::sample::MAX_CAPTURED;

use super::{
    client::Client,
    flags::{Misuse, duration},
    interrupt,
    output::{Closed, Output},
};
use crate::{
    api::protocol::{Frames, Request, samples},
    files::pcapng::{self, Pcapng},
    types::{
        error::Hinted,
        text::{counted, grouped},
    },
};

#[derive(Debug, Args)]
#[command(after_help = "Each packet's reason is its comment, which Wireshark shows. In a flood the packets are a \
    random sample, and the comment says how many each stands for.\n\n\
    Example:\n  sudo limiter capture -w - | tcpdump -nr -")]
pub struct CaptureArgs {
    /// Where to write; `-` for standard output
    #[arg(long, short, value_name = "FILE")]
    write: PathBuf,
    /// Stop after this many packets
    #[arg(long, short, default_value_t = 10_000, value_parser = clap::value_parser!(u64).range(1..))]
    count: u64,
    /// Stop after this long
    #[arg(long = "for", value_name = "DURATION", value_parser = duration)]
    duration: Option<Duration>,
    /// Keep this much of each frame
    #[arg(long, short, value_name = "BYTES", default_value_t = MAX_CAPTURED)]
    #[arg(value_parser = clap::value_parser!(u32).range(14..=i64::from(MAX_CAPTURED)))]
    snaplen: u32,
    /// Only the packets that this rule or service refused
    #[arg(long, value_name = "NAME")]
    rule: Option<String>,
    /// The packets that passed too
    #[arg(long, conflicts_with = "rule")]
    passed: bool,
}

impl CaptureArgs {
    pub fn run(self, client: Client, output: Output) -> Result<()> {
        let piped = self.write == Path::new("-");
        if piped && io::stdout().is_terminal() {
            bail!(Misuse(Hinted::new("a capture is not text").fix("limiter capture -w - | tcpdump -nr -")));
        }
        let (frames, noun) = if self.passed { (Frames::All, "packet") } else { (Frames::Dropped, "dropped packet") };
        let mut stream = client.follow(&Request::Samples(frames))?;
        let failure = || format!("cannot write {}", self.write.display());
        let mut out: Box<dyn Write> =
            if piped { Box::new(io::stdout()) } else { Box::new(pcapng::create(&self.write).with_context(failure)?) };
        let mut file = Pcapng::new(Vec::new(), self.snaplen)?;
        let (started, interrupted) = (Instant::now(), interrupt::catch());
        _ = writeln!(io::stderr(), "capturing up to {} {noun}s; Ctrl-C stops", grouped(self.count));

        let (mut written, mut represented) = (0, 0);
        loop {
            let (batch, records) = stream.batch()?;
            batch.interfaces.iter().try_for_each(|tap| file.describe(&tap.name).map(drop))?;
            let wanted = samples(&records).filter(|(sample, _)| {
                let refuser = batch.refuser(sample).and_then(|refuser| Some(refuser.split_once(' ')?.1));
                (self.passed || !sample.passes()) && self.rule.as_deref().is_none_or(|name| refuser == Some(name))
            });
            for (sample, bytes) in wanted.take((self.count - written) as usize) {
                file.add(batch.record(&sample, bytes))?;
                written += 1;
                represented += u64::from(sample.weight);
            }
            // Whole blocks only, so that the file can be read at any moment.
            match out.write_all(&std::mem::take(file.output())).and_then(|()| out.flush()) {
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => bail!(Closed),
                result => result.with_context(failure)?,
            }
            if written == self.count || interrupted() || self.duration.is_some_and(|time| started.elapsed() >= time) {
                break;
            }
        }

        let sampled = (represented > written).then(|| format!(", a sample of about {}", grouped(represented)));
        let summary = format!("captured {}{}", counted(written as usize, noun), sampled.unwrap_or_default());
        if piped {
            _ = writeln!(io::stderr(), "{summary}");
            return Ok(());
        }
        output.report(&serde_json::json!({ "captured": written, "represented": represented }), |_| summary)
    }
}
