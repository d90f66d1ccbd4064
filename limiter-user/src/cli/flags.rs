//! A rule's keys as flags. Their values are read by the same code as a file's.

use std::{fmt, time::Duration};

use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};

use crate::{config::edit::Keys, types::units};

/// Wrong usage that the parser of the command line cannot see.
#[derive(Debug)]
pub struct Misuse(pub String);

impl fmt::Display for Misuse {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

impl std::error::Error for Misuse {}

/// The value of `--for`.
pub fn duration(text: &str) -> Result<Duration, String> {
    units::duration(Duration::from_millis(1)..=units::LONGEST)(text)
}

/// The key, the flag, the name of its value, whether it may be repeated, and its help.
const FLAGS: [(&str, &str, &str, bool, &str); 19] = [
    ("match", "match", "TRAFFIC", true, "udp/53, tcp/80,443, udp/27000-27100, tcp or icmp [default: all IP traffic]"),
    ("from", "from", "ADDR", true, "Only these sources"),
    ("to", "to", "ADDR", true, "Only these destinations"),
    ("except", "except", "ADDR", true, "Not these sources"),
    ("rate", "rate", "RATE", false, "1000/s, 100/min, 5/10s, 10Mbit/s or 1MB/s"),
    (
        "algorithm",
        "algorithm",
        "NAME",
        false,
        "token-bucket (the default), sliding-window, fixed-window or leaky-bucket",
    ),
    ("burst", "burst", "N", false, "The size of a bucket [default: the count in the rate]"),
    ("cells", "cells", "N", false, "The parts of a sliding window [default: 10]"),
    ("per", "per", "KEY", true, "source (the default), subnet, destination, port, several of those, or total"),
    ("ipv4_prefix", "ipv4-prefix", "BITS", false, "What counts as one IPv4 source [default: 32; 24 for a subnet]"),
    ("ipv6_prefix", "ipv6-prefix", "BITS", false, "What counts as one IPv6 source [default: 64; 48 for a subnet]"),
    ("count", "count", "WHAT", false, "packets (the default), or connections: TCP SYNs"),
    ("action", "action", "ACTION", false, "drop (the default), reject: reset a SYN, or observe: count and pass"),
    ("shed", "shed", "HOW", false, "When a shared limit is full: fair (the default) or random"),
    ("warmup", "warmup", "DURATION", false, "The time to reach the full rate after a quiet spell"),
    ("cold_factor", "cold-factor", "N", false, "The cold rate is the rate divided by this [default: 3]"),
    ("clock", "clock", "CLOCK", false, "auto (the default), or fine: nanoseconds, where auto would count in ticks"),
    ("scope", "scope", "SCOPE", false, "host (the default), or fleet: all hosts hold the limit together"),
    ("ban", "ban", "TERMS", false, "Ban those who stay over the limit: after=5000,within=10s,for=1min,max=1h"),
];

impl Args for Keys {
    fn augment_args(command: Command) -> Command {
        command.args(FLAGS.map(|(key, flag, value, repeats, help)| {
            let action = if repeats { ArgAction::Append } else { ArgAction::Set };
            let argument = Arg::new(key).long(flag).value_name(value).action(action).help(help);
            argument.alias((key != flag).then_some(key)).help_heading("Rule (an empty value restores the default)")
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Keys {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = |(key, ..): &(&str, _, _, _, _)| Some((key.to_string(), matches.get_many(key)?.cloned().collect()));
        Ok(Self(FLAGS.iter().filter_map(given).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|keys| *self = keys)
    }
}
