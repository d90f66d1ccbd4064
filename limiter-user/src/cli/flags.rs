//! A rule's keys as flags. Their values are read by the same code as a file's.

use std::time::Duration;

use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};

use crate::{
    config::{
        edit::Keys,
        key::{self, Flag},
    },
    types::{error::Hinted, units},
};

/// Wrong usage that the parser of the command line cannot see.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Misuse(pub Hinted);

impl Misuse {
    pub fn new(message: String) -> Self {
        Self(Hinted::new(message))
    }
}

/// Reads the value of `--for`.
pub fn duration(text: &str) -> Result<Duration, String> {
    units::duration(Duration::from_millis(1)..=units::LONGEST)(text)
}

fn argument(&Flag { key, value, repeats, help }: &Flag) -> Arg {
    let flag = key.replace('_', "-");
    let action = if repeats { ArgAction::Append } else { ArgAction::Set };
    let argument =
        Arg::new(key).long(&flag).value_name(value).action(action).help(help).alias((key != flag).then_some(key));
    if value == "BOOL" { argument.num_args(0..=1).default_missing_value("true") } else { argument }
}

fn given(flags: impl Iterator<Item = &'static Flag>, matches: &ArgMatches) -> Keys {
    Keys(
        flags
            .filter_map(|Flag { key, .. }| Some((key.to_string(), matches.get_many(key)?.cloned().collect())))
            .collect(),
    )
}

/// The flags that describe a packet.
#[derive(Debug)]
pub struct PacketFlags(pub Keys);

/// Makes a type stand for some of the [`key::FLAGS`].
macro_rules! flags {
    ($type:ty, $wrap:expr, $flags:expr, $heading:literal) => {
        impl Args for $type {
            fn augment_args(command: Command) -> Command {
                command.args($flags.map(|flag| argument(flag).help_heading($heading)))
            }

            fn augment_args_for_update(command: Command) -> Command {
                Self::augment_args(command)
            }
        }

        impl FromArgMatches for $type {
            fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
                Ok($wrap(given($flags, matches)))
            }

            fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
                Self::from_arg_matches(matches).map(|flags| *self = flags)
            }
        }
    };
}

flags!(Keys, std::convert::identity, key::FLAGS.iter(), "Rule (an empty value restores the default)");
flags!(
    PacketFlags,
    PacketFlags,
    key::FLAGS.iter().filter(|flag| key::OF_CONDITIONS.contains(&flag.key)),
    "Packet (of a range, its first value)"
);
