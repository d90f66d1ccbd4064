//! `limiter doctor`.

use std::fs;

use anyhow::{Result, ensure};
use clap::Args;
use serde::Serialize;

use super::output::Output;
use crate::{
    host::{
        Interface,
        advice::{self, Finding, Level},
        device::Device,
        requirements,
    },
    instance::BPF_FILE_SYSTEM,
    text::counted,
};

#[derive(Debug, Args)]
#[command(after_help = "Changes nothing. Exits with 1 if limiter could not run. After a warning it can, but perhaps \
    only in generic mode, which is slower.")]
pub struct Doctor {
    /// The interfaces to check [default: all but loopback]
    #[arg(value_name = "IFACE", value_delimiter = ',')]
    interfaces: Vec<String>,
}

#[derive(Serialize)]
struct Check {
    /// `host`, or an interface.
    subject: String,
    #[serde(flatten)]
    finding: Finding,
}

impl Doctor {
    pub fn run(self, output: Output) -> Result<()> {
        let named = !self.interfaces.is_empty();
        let mut interfaces = self.interfaces.iter().map(|name| Interface::require(name)).collect::<Result<Vec<_>>>()?;
        if !named {
            interfaces = Interface::all()?.into_iter().filter(|interface| interface.name != "lo").collect();
        }
        let mut checks = Vec::from(host().map(|finding| Check { subject: "host".into(), finding }));
        for interface in &interfaces {
            let findings = advice::examine(interface, &Device::read(&interface.name)).into_iter();
            checks.extend(findings.chain([program(interface)]).map(|mut finding| {
                // Nobody may want to limit this one.
                finding.level = finding.level.min(if named { Level::Failure } else { Level::Warning });
                Check { subject: interface.name.clone(), finding }
            }));
        }
        let failures = checks.iter().filter(|check| check.finding.level == Level::Failure).count();
        output.report(&serde_json::json!({ "ok": failures == 0, "checks": checks }), |_| render(&checks))?;
        ensure!(failures == 0, "{} failed", counted(failures, "check"));
        Ok(())
    }
}

fn host() -> [Finding; 4] {
    let required = |check, outcome: Result<()>, ok: String| match outcome.map_err(|error| format!("{error:#}")) {
        Ok(()) => Finding::ok(check, ok),
        Err(error) => match error.split_once("\n  fix: ") {
            Some((message, fix)) => Finding::failure(check, message, fix.to_owned()),
            None => Finding::failure(check, error, None),
        },
    };
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let pins = if requirements::has_bpf_file_system() {
        Finding::ok("bpffs", format!("the BPF file system is at {BPF_FILE_SYSTEM}"))
    } else {
        let fix = format!("sudo mount -t bpf bpf {BPF_FILE_SYSTEM}");
        Finding::warning("bpffs", "the BPF file system is not mounted; `run` will try to mount it", fix)
    };
    // Only the first network namespace has this file.
    let jit = match fs::read_to_string("/proc/sys/net/core/bpf_jit_enable").as_deref().map(str::trim) {
        Ok("0") => Finding::warning(
            "jit",
            "BPF is interpreted, which is several times slower",
            "sudo sysctl net.core.bpf_jit_enable=1".to_owned(),
        ),
        Ok(_) => Finding::ok("jit", "BPF is compiled to machine code"),
        Err(_) => Finding::ok("jit", "the setting cannot be seen from here"),
    };
    [
        required("kernel", requirements::kernel(), format!("Linux {release}")),
        required("privileges", requirements::privileges(), "enough to load and attach".into()),
        pins,
        jit,
    ]
}

fn program(interface: &Interface) -> Finding {
    match (advice::program(interface), interface.program) {
        (Some((_, Some(name))), Some((mode, _))) if name == "limiter" => {
            Finding::ok("program", format!("limiter is attached, in {mode} mode"))
        }
        (Some((finding, _)), _) => finding,
        (None, _) => Finding::ok("program", "no XDP program is attached"),
    }
}

fn render(checks: &[Check]) -> String {
    let mut lines = Vec::new();
    for group in checks.chunk_by(|a, b| a.subject == b.subject) {
        lines.push(group[0].subject.clone());
        for Check { finding, .. } in group {
            let level = ["ok", "WARN", "FAIL"][finding.level as usize];
            let text = finding.in_full().replace('\n', "\n                  ");
            lines.push(format!("  {level:<4}  {:<10}  {text}", finding.check));
        }
    }
    lines.join("\n")
}
