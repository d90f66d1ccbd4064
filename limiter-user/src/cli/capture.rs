//! `limiter capture`.

use std::{
    fs::File,
    io::{self, IsTerminal, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use clap::Args;
use limiter_ebpf::abi::{
    sample::{MAX_CAPTURED, Sample},
    verdict::Reason,
};
use pcap_file::{
    DataLink,
    pcapng::{
        PcapNgWriter,
        blocks::{
            enhanced_packet::{EnhancedPacketBlock, EnhancedPacketOption},
            interface_description::{InterfaceDescriptionBlock, InterfaceDescriptionOption},
            opt_common::CommonOption,
        },
    },
};

use super::{
    client::Client,
    flags::{Misuse, duration},
    interrupt,
    output::{Closed, Output},
};
use crate::{
    api::protocol::{Batch, Request, Tap, samples},
    types::{
        error::Hinted,
        text::{counted, grouped, printable},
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
}

impl CaptureArgs {
    pub fn run(self, client: Client, output: Output) -> Result<()> {
        let piped = self.write == Path::new("-");
        if piped && io::stdout().is_terminal() {
            bail!(Misuse(Hinted::new("a capture is not text").fix("limiter capture -w - | tcpdump -nr -")));
        }
        let mut stream = client.follow(&Request::Samples { frames: true })?;
        let failure = || format!("cannot write {}", self.write.display());
        let mut out: Box<dyn Write> = if piped {
            Box::new(io::stdout())
        } else {
            // Packets hold other people's data.
            let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&self.write);
            Box::new(file.with_context(failure)?)
        };
        let mut file = Pcapng { writer: PcapNgWriter::new(Vec::new())?, taps: Vec::new(), snaplen: self.snaplen };
        let (started, interrupted) = (Instant::now(), interrupt::catch());
        _ = writeln!(io::stderr(), "capturing up to {} dropped packets; Ctrl-C stops", grouped(self.count));

        let (mut written, mut represented) = (0, 0);
        loop {
            let (batch, records) = stream.batch()?;
            file.describe(&batch.interfaces)?;
            let wanted = samples(&records).filter(|(sample, bytes)| {
                let refuser = batch.refuser(sample).and_then(|refuser| Some(refuser.split_once(' ')?.1));
                !bytes.is_empty() && self.rule.as_deref().is_none_or(|name| refuser == Some(name))
            });
            for (sample, bytes) in wanted.take((self.count - written) as usize) {
                file.add(&batch, &sample, bytes)?;
                written += 1;
                represented += u64::from(sample.weight);
            }
            // Whole blocks only, so that the file can be read at any moment.
            match out.write_all(&std::mem::take(file.writer.get_mut())).and_then(|()| out.flush()) {
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => bail!(Closed),
                result => result.with_context(failure)?,
            }
            if written == self.count || interrupted() || self.duration.is_some_and(|time| started.elapsed() >= time) {
                break;
            }
        }

        let sampled = (represented > written).then(|| format!(", a sample of about {}", grouped(represented)));
        let summary =
            format!("captured {}{}", counted(written as usize, "dropped packet"), sampled.unwrap_or_default());
        if piped {
            _ = writeln!(io::stderr(), "{summary}");
            return Ok(());
        }
        output.report(&serde_json::json!({ "captured": written, "represented": represented }), |_| summary)
    }
}

/// Every interface is described as Ethernet, since tcpdump refuses a file that mixes kinds of link.
struct Pcapng {
    writer: PcapNgWriter<Vec<u8>>,
    taps: Vec<Tap>,
    snaplen: u32,
}

impl Pcapng {
    fn describe(&mut self, taps: &[Tap]) -> Result<()> {
        for tap in taps {
            if !self.taps.contains(tap) {
                let options = vec![InterfaceDescriptionOption::IfName(printable(&tap.name).into())];
                let block = InterfaceDescriptionBlock { linktype: DataLink::ETHERNET, snaplen: self.snaplen, options };
                self.writer.write_pcapng_block(block)?;
                self.taps.push(tap.clone());
            }
        }
        Ok(())
    }

    fn add(&mut self, batch: &Batch, sample: &Sample, bytes: &[u8]) -> Result<()> {
        // A packet that came by way of a bond's member names that member.
        let place = self.taps.iter().rposition(|tap| tap.index == sample.interface).unwrap_or(0);
        let mut data = Vec::new();
        if self.taps.get(place).is_some_and(|tap| tap.bare) {
            data.extend([0; 12]);
            data.extend(if bytes[0] >> 4 == 6 { libc::ETH_P_IPV6 as u16 } else { libc::ETH_P_IP as u16 }.to_be_bytes());
        }
        let original_len = sample.frame_length + data.len() as u32;
        data.extend(bytes);
        data.truncate(self.snaplen as usize);

        let mut comment = sample.reason().map_or("dropped", Reason::name).to_owned();
        comment.extend(batch.refuser(sample).map(|refuser| format!(" by {refuser}")));
        comment.extend((sample.weight > 1).then(|| format!(" (1 in {})", sample.weight)));
        self.writer.write_pcapng_block(EnhancedPacketBlock {
            interface_id: place as u32,
            timestamp: Duration::from_nanos(sample.time.0.wrapping_add(batch.epoch)),
            original_len,
            data: data.into(),
            options: vec![EnhancedPacketOption::Common(CommonOption::Comment(comment.into()))],
        })?;
        Ok(())
    }
}
