//! `limiter replay`.

use std::{
    fs::{self, File},
    io::{self, BufWriter, Read, Write},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};

use super::{
    attacks, check,
    flags::Misuse,
    output::{Output, table},
    status,
};
use crate::{
    api::status::Status,
    config::{AddressOrList, Addresses, Config, DEFAULT_FILE, key},
    files::{pcapng, pipe},
    linux::instance::Instance,
    lists::configured::ConfiguredLists,
    sim::replay::{self, CaptureSummary, ReplayReport},
    types::text::{counted, grouped, printable, seconds},
};

#[derive(Debug, Args)]
#[command(after_help = "XDP sees only what arrives, so capture with `-Q in` or `-i any`, or give --to.\n\n\
    Example:\n  sudo tcpdump -i eth0 -Q in -s 128 -w day.pcap\n  limiter replay day.pcap --config new.toml")]
pub struct ReplayArgs {
    /// A pcap or pcapng file; `-` reads standard input
    #[arg(value_name = "FILE")]
    capture: PathBuf,
    /// The configuration to try
    #[arg(long, value_name = "FILE", default_value = DEFAULT_FILE)]
    config: PathBuf,
    /// Try `limiter protect`, in place of a configuration
    #[arg(long, conflicts_with = "config")]
    protect: bool,
    /// Write the packets that passed to this file, as pcapng
    #[arg(long, short, value_name = "FILE")]
    write: Option<PathBuf>,
    /// Judge only the packets for these addresses or prefixes
    #[arg(long, value_name = "ADDR", value_delimiter = ',')]
    to: Vec<AddressOrList>,
    /// How many sources to list
    #[arg(long, value_name = "COUNT", default_value_t = 10)]
    sources: usize,
}

impl ReplayArgs {
    pub fn run(self, instance: &Instance, output: Output) -> Result<()> {
        let (config, lists) = match self.protect {
            true => (Config::parse(&format!("[{}]", key::PROTECT))?, ConfiguredLists::default()),
            false => check::load(&self.config, instance).map(|(_, config, lists)| (config, lists))?,
        };
        let Addresses { mut ranges, lists: names } = self.to.into_iter().collect();
        if let Some(name) = names.iter().find(|&name| !config.has_list(name)) {
            bail!(config.no_such_list(name));
        }
        ranges.extend(lists.named.parts(&names).all());
        let failure = || format!("cannot replay {}", self.capture.display());
        let (input, length): (Box<dyn Read>, _) = if self.capture == Path::new("-") {
            (Box::new(io::stdin()), 0)
        } else {
            (Box::new(pipe::open(&self.capture).with_context(failure)?), fs::metadata(&self.capture)?.len())
        };
        let mut passed = self.write.as_deref().map(|path| create(path, &self.capture)).transpose()?;
        let mut replay = replay::Replay::new(&config, &lists, &ranges)?;
        passed.as_mut().map(|file| replay.write_passed(file)).transpose()?;
        // It is drawn only on a terminal.
        let template = if length == 0 { "{spinner} {bytes}" } else { "{wide_bar} {bytes}/{total_bytes}, {eta} left" };
        let bar = ProgressBar::new(length).with_style(ProgressStyle::with_template(template)?);
        let report = replay.run(bar.wrap_read(input), self.sources);
        bar.finish_and_clear();
        let report = report.with_context(failure)?;
        passed.iter_mut().try_for_each(Write::flush).context("cannot write the packets that passed")?;
        for warning in lists.unfetched(&config).chain(warnings(&report.capture)) {
            _ = writeln!(io::stderr(), "warning: {}", printable(&warning));
        }
        output.report(&report, render)
    }
}

fn create(path: &Path, capture: &Path) -> Result<BufWriter<File>> {
    let identity = |path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    ensure!(path != Path::new("-"), Misuse::new("the report goes to standard output, so -w needs a file".into()));
    ensure!(
        identity(path).is_none_or(|own| Some(own) != identity(capture)),
        Misuse::new("-w names the capture itself".into())
    );
    pcapng::create(path).map(BufWriter::new).with_context(|| format!("cannot write {}", path.display()))
}

fn warnings(capture: &CaptureSummary) -> Vec<String> {
    let packets = |count: u64| (count > 0).then(|| counted(count as usize, "packet"));
    let all = [
        capture.damage.as_ref().map(|damage| format!("{damage}; this is the result up to there")),
        packets(capture.clipped).map(|packets| {
            format!(
                "left out {packets} cut off before what the rules read; capture with `-s 128`, or more for a `payload`"
            )
        }),
        packets(capture.possible_copies).map(|packets| {
            format!(
                "{packets} had the same bytes as one just before; if the host has a bridge, a bond or a VLAN, they may \
                 be counted twice, so capture one device, or with `-i any -y LINUX_SLL2`"
            )
        }),
        packets(capture.out_of_order)
            .map(|packets| format!("time goes back at {packets}, which overstates rates; sort with `reordercap`")),
    ];
    all.into_iter().flatten().collect()
}

fn render(report: &ReplayReport) -> String {
    let ReplayReport { status, capture, rates, sources } = report;
    let mut head = format!("{} in {:.3} s", counted(capture.packets as usize, "packet"), capture.seconds);
    for (count, what) in [
        (capture.outgoing, "outgoing"),
        (capture.copies, "seen again on stacked devices"),
        (capture.elsewhere, "for other addresses"),
    ] {
        head.extend((count > 0).then(|| format!(", less {} {what}", grouped(count))));
    }
    let marked = |estimated: bool, count| format!("{}{}", if estimated { "~" } else { "" }, grouped(count));
    let mut parts = vec![head, status::render(&Status { attacks: Vec::new(), ..status.clone() })];
    parts.extend(status.attacks.iter().map(attacks::render));
    if !rates.is_empty() {
        let rows = rates.iter().zip(&status.rules).map(|(rates, rule)| {
            let window = seconds(Duration::from_secs_f64(rates.window_seconds));
            let what =
                format!("{} in {window} per {}", rates.unit, rule.per.join(" and ")).replace("per total", "in total");
            [rates.rule.clone(), what, marked(rates.estimated, rates.p99), marked(rates.estimated, rates.peak)]
        });
        parts.push(table(["RULE", "OFFERED", "P99", "PEAK"], 2, rows));
    }
    if !sources.is_empty() {
        let rows = sources.iter().map(|source| {
            let [passed, dropped] = [source.passed, source.dropped].map(|count| marked(source.estimated, count));
            [source.address.to_string(), source.dropped_by.clone().unwrap_or_default(), passed, dropped]
        });
        parts.push(table(["SOURCE", "DROPPED BY", "PASSED", "DROPPED"], 2, rows));
    }
    if rates.iter().any(|rates| rates.estimated) || sources.iter().any(|source| source.estimated) {
        parts.push("~ marks an estimate: there were too many sources to count each".into());
    }
    parts.join("\n\n")
}
