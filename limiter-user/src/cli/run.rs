//! `limiter run` and `limiter protect`.

use std::{
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::{Result, bail};
use clap::{Args, ValueEnum};
use limiter_ebpf::abi::settings::MAX_INTERFACES;
use toml_edit::Value;

use super::flags::Misuse;
use crate::{
    config::{Config, DEFAULT_FILE, Problem, ProtectMode, edit::Keys, key},
    daemon::{Origin, service},
    linux::{host::Mode, instance::Instance},
    types::{error::Hinted, text::message},
};

#[derive(Debug, Args)]
#[command(after_help = "Rule flags make one rule, named `default`. Ctrl-C and SIGTERM take the limits away. \
    SIGUSR2, like a crash, leaves them in force for the next `run` to take over.")]
pub struct Run {
    /// The interfaces to limit, in place of the file's
    #[arg(value_name = "IFACE", value_delimiter = ',')]
    interfaces: Vec<String>,
    /// The configuration file [default, when no rule flag is given: /etc/limiter/limiter.toml]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where the program runs
    #[arg(long, default_value = "auto")]
    mode: ModeFlag,
    #[command(flatten)]
    flags: Keys,
}

#[derive(Debug, Args)]
#[command(
    after_help = "It is `run` with an empty [protect] and no file. `limiter attacks` and `limiter top` show what it finds."
)]
pub struct ProtectArgs {
    /// The interfaces to protect
    #[arg(value_name = "IFACE", value_delimiter = ',', required = true)]
    interfaces: Vec<String>,
    /// Report attacks, and stop none
    #[arg(long)]
    observe: bool,
    /// Nothing slower is an attack [default: 2000/s, or more for a busy service]
    #[arg(long, value_name = "RATE")]
    threshold: Option<String>,
    /// Where the program runs
    #[arg(long, default_value = "auto")]
    mode: ModeFlag,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum ModeFlag {
    /// Native where the driver has it, else generic; tc beside another XDP program
    Auto,
    /// In the driver
    Native,
    /// In the network stack: works everywhere, and is slower
    Generic,
    /// At the traffic-control hook: leaves XDP to another program, and is slower
    Tc,
}

impl Run {
    pub fn run(self, instance: &Instance) -> Result<()> {
        let Self { interfaces, config, mode, flags } = self;
        let file = match config {
            Some(path) => Some(std::path::absolute(path)?),
            None if flags != Keys::default() && interfaces.is_empty() => {
                bail!(Misuse(Hinted::new("no interface is named").fix("limiter run eth0 --rate 1000/s")))
            }
            None if flags != Keys::default() => None,
            None if Path::new(DEFAULT_FILE).try_exists().is_ok_and(|exists| !exists) => bail!(
                Hinted::new(format!("there are no rules: no rule flag was given, and {DEFAULT_FILE} does not exist"))
                    .fix(format!("limiter run {} --rate 1000/s", interfaces.first().map_or("eth0", String::as_str)))
                    .fix("limiter run --config FILE")
                    .fix(format!("limiter protect {}", interfaces.first().map_or("eth0", String::as_str)))
            ),
            None => Some(DEFAULT_FILE.into()),
        };
        serve(instance, Origin { file, interfaces, flags, ..Origin::default() }, mode)
    }
}

impl ProtectArgs {
    pub fn run(self, instance: &Instance) -> Result<()> {
        let mut text = format!("[{}]\n", key::PROTECT);
        let keys =
            [(key::MODE, self.observe.then(|| ProtectMode::Observe.to_string())), (key::THRESHOLD, self.threshold)];
        text.extend(keys.into_iter().filter_map(|(key, value)| Some(format!("{key} = {}\n", Value::from(value?)))));
        Config::parse(&text).map_err(|problem| Misuse::new(problem.message))?;
        serve(instance, Origin { text, interfaces: self.interfaces, ..Origin::default() }, self.mode)
    }
}

fn serve(instance: &Instance, mut origin: Origin, mode: ModeFlag) -> Result<()> {
    let mut seen = std::collections::HashSet::new();
    origin.interfaces.retain(|name| seen.insert(name.clone()));
    if origin.interfaces.len() > MAX_INTERFACES {
        bail!(Misuse::new(format!("one instance takes up to {MAX_INTERFACES} interfaces")));
    }
    let mode = match mode {
        ModeFlag::Auto => None,
        ModeFlag::Native => Some(Mode::Native),
        ModeFlag::Generic => Some(Mode::Generic),
        ModeFlag::Tc => Some(Mode::Tc),
    };
    start_log();
    // A problem in a file comes with its place, so a bare one is in the flags.
    service::run(instance, origin, mode).map_err(|error| match error.downcast::<Problem>() {
        Ok(problem) => Misuse::new(problem.message).into(),
        Err(other) => other,
    })
}

fn start_log() {
    // The journal adds its own times.
    let timed = std::env::var_os("JOURNAL_STREAM").is_none();
    let filter = env_logger::Env::new().filter_or("LIMITER_LOG", "limiter=info");
    let mut logger = env_logger::Builder::from_env(filter);
    logger.format(move |out, record| {
        let time = if timed { format!("{} ", out.timestamp_millis()) } else { String::new() };
        let level = match record.level() {
            log::Level::Error => "error: ",
            log::Level::Warn => "warning: ",
            _ => "",
        };
        writeln!(out, "{time}{level}{}", message(&record.args().to_string()))
    });
    logger.init();
}
