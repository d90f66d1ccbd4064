//! The command line: a file for each verb, which talks to the daemon and prints.

mod attacks;
mod breakers;
mod capture;
mod check;
mod client;
mod detach;
mod doctor;
mod events;
mod flags;
mod fleet;
mod init;
mod interrupt;
mod lists;
mod manual;
mod output;
mod replay;
mod run;
mod set;
mod status;
mod top;
mod why;

use std::{
    io::{self, Write},
    process::ExitCode,
};

use anyhow::Result;
use clap::{Parser, Subcommand};

use self::{client::Client, output::Output};
use crate::{
    api::protocol::Request,
    linux::instance::Instance,
    lists::entries::Kind,
    types::text::{message, printable},
};

/// Holds each source to its packet rate, in the network driver.
///
/// With no command, shows the status.
#[derive(Debug, Parser)]
#[command(
    name = "limiter",
    version,
    after_help = "Examples:\n  sudo limiter protect eth0\n  sudo limiter run eth0 --match udp/53 --rate 1000/s"
)]
pub struct Arguments {
    /// Which limiter on this host: names its socket, its pins and its stored state
    #[arg(long, global = true, env = "LIMITER_INSTANCE", default_value = "default", value_name = "NAME")]
    instance: Instance,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
    /// With no command: show the status every second
    #[arg(long, hide = true)]
    watch: bool,
    #[command(subcommand)]
    verb: Option<Verb>,
}

#[derive(Debug, Subcommand)]
enum Verb {
    /// Find floods and stop just those, with no rule written; runs in the foreground
    Protect(run::ProtectArgs),
    /// Show current and past attacks: when, how large, the signature, and what was done
    Attacks,
    /// Print the rules that would stop what is arriving now; changes nothing
    Suggest(attacks::Suggest),
    /// Print a configuration for the services that this host runs
    Init(init::Init),
    /// Run the daemon, in the foreground
    Run(run::Run),
    /// Show interfaces, rules, counters and current rates
    Status(status::StatusArgs),
    /// Create or change a rule, live
    Set(set::SetArgs),
    /// Remove a rule, live
    Unset(set::Unset),
    /// Apply the configuration file, whole or not at all
    Reload,
    /// Validate a configuration file and its lists, and say how it differs from the running one; needs no root
    Check(check::CheckArgs),
    /// Print the running configuration, in a form that loads again
    Config,
    /// Remove everything from the kernel, and stop the daemon if there is one
    Detach,
    /// Drop everything from addresses, prefixes or ranges
    Block(lists::Block),
    /// Remove a block, or lift a ban
    Unblock(lists::Unblock),
    /// Exempt addresses from every limit, block and ban
    Allow(lists::Allow),
    /// Remove an allowlist entry
    Disallow(lists::Addresses),
    /// Show allows, blocks and bans, with where each came from and the time left
    List(lists::ListArgs),
    /// Watch rates, rules, the heaviest sources, bans and breakers, live
    Top(top::Top),
    /// Hold a circuit breaker open or closed, or give it back to its outcomes
    Breaker(breakers::BreakerArgs),
    /// Tell a circuit breaker how calls have ended
    Report(breakers::ReportArgs),
    /// Shed the services of low priority, or all but the critical ones
    Degrade(breakers::Degrade),
    /// Show the hosts that share limits with this one, or publish rules to them
    Fleet(fleet::FleetArgs),
    /// Say what would happen to a packet now, what decides it, and the allowance left
    Why(why::Why),
    /// Follow attacks, bans, breaker changes, reloads and other changes
    Events(events::EventsArgs),
    /// Write a sample of the dropped packets, or of all, with each one's reason, as pcapng
    Capture(capture::CaptureArgs),
    /// Run a packet capture through a configuration, and report what it would drop; needs no root
    Replay(replay::ReplayArgs),
    /// Check this host and its interfaces, and print the fix for each problem
    Doctor(doctor::Doctor),
    /// Print the script that completes commands in a shell
    Completions(manual::Completions),
    /// Write the manual pages into a folder
    #[command(hide = true)]
    Manual(manual::Manual),
}

pub fn main() -> ExitCode {
    let arguments = match Arguments::try_parse() {
        Ok(arguments) => arguments,
        Err(help) if !help.use_stderr() => help.exit(),
        // It quotes the arguments as they came.
        Err(error) => {
            _ = write!(io::stderr(), "{}", printable(&error.to_string()));
            return ExitCode::from(2);
        }
    };
    let Err(error) = dispatch(arguments) else { return ExitCode::SUCCESS };
    if error.is::<output::Closed>() {
        return ExitCode::SUCCESS;
    }
    _ = writeln!(io::stderr(), "error: {}", message(&format!("{error:#}")));
    if error.is::<flags::Misuse>() { ExitCode::from(2) } else { ExitCode::FAILURE }
}

fn dispatch(Arguments { instance, json, watch, verb }: Arguments) -> Result<()> {
    let (client, output) = (Client(&instance), Output { json });
    let done = match verb.unwrap_or(Verb::Status(status::StatusArgs { watch })) {
        Verb::Run(run) => return run.run(&instance),
        Verb::Protect(protect) => return protect.run(&instance),
        Verb::Attacks => return attacks::list(client, output),
        Verb::Suggest(suggest) => return suggest.run(client, output),
        Verb::Init(init) => return init.run(output),
        Verb::Status(show) => return show.run(client, output),
        Verb::List(show) => return show.run(client, output),
        Verb::Top(top) => return top.run(client, output),
        Verb::Replay(replay) => return replay.run(&instance, output),
        Verb::Doctor(doctor) => return doctor.run(output),
        Verb::Completions(completions) => return completions.run(),
        Verb::Manual(manual) => return manual.run(),
        Verb::Fleet(fleet) => return fleet.run(client, output),
        Verb::Why(why) => return why.run(client, output),
        Verb::Events(events) => return events.run(client, output),
        Verb::Capture(capture) => return capture.run(client, output),
        Verb::Config => {
            let text: String = client.call(&Request::Config)?;
            return output
                .report(&serde_json::json!({ "toml": text }), |_| text.replace("\r\n", "\n").trim_end().to_owned());
        }
        Verb::Check(check) => check.run(client)?,
        Verb::Detach => detach::run(client)?,
        Verb::Breaker(breaker) => client.call(&breaker.request())?,
        Verb::Report(report) => client.call(&report.request())?,
        Verb::Degrade(degrade) => client.call(&degrade.request())?,
        Verb::Reload => client.call(&Request::Reload)?,
        Verb::Set(set) => client.call(&set.request()?)?,
        Verb::Unset(unset) => client.call(&unset.request())?,
        Verb::Block(block) => client.call(&block.request()?)?,
        Verb::Allow(allow) => client.call(&allow.request(Kind::Allow, false, None)?)?,
        Verb::Unblock(unblock) => client.call(&unblock.request()?)?,
        Verb::Disallow(addresses) => client.call(&addresses.removal(Kind::Allow, None)?)?,
    };
    output.done(&done)
}
