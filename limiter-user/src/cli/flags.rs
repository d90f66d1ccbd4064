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

impl Args for Keys {
    fn augment_args(command: Command) -> Command {
        command.args(key::FLAGS.iter().map(|&Flag { key, value, repeats, help }| {
            let flag = key.replace('_', "-");
            let action = if repeats { ArgAction::Append } else { ArgAction::Set };
            let argument = Arg::new(key).long(&flag).value_name(value).action(action).help(help);
            argument.alias((key != flag).then_some(key)).help_heading("Rule (an empty value restores the default)")
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Keys {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = |Flag { key, .. }: &Flag| Some((key.to_string(), matches.get_many(key)?.cloned().collect()));
        Ok(Self(key::FLAGS.iter().filter_map(given).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|keys| *self = keys)
    }
}
