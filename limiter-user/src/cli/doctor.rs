//! `limiter doctor`.

use crate::linux::bpf::program_name;
use anyhow::{Result, ensure};
use clap::Args;
use serde::Serialize;

use super::output::Output;
use crate::{
    linux::{
        host::{
            Interface, Mode,
            advice::{self, Finding, Severity},
            answers,
            device::Device,
            requirements,
        },
        instance::BPF_FILE_SYSTEM,
    },
    types::{error::Hinted, text::counted},
};

#[derive(Debug, Args)]
#[command(after_help = "Changes nothing. Exits with 1 if limiter could not run. After a warning it can, but perhaps \
    only in generic mode, which is slower, or without the feature that it names.")]
pub struct Doctor {
    /// The interfaces to check [default: all but loopback]
    #[arg(value_name = "IFACE", value_delimiter = ',')]
    interfaces: Vec<String>,
}

#[derive(Serialize)]
struct SubjectFinding {
    /// This is `host`, or an interface.
    subject: String,
    #[serde(flatten)]
    finding: Finding,
}

impl Doctor {
    pub fn run(self, output: Output) -> Result<()> {
        let named = !self.interfaces.is_empty();
        let mut interfaces = self.interfaces.iter().map(|name| Interface::require(name)).collect::<Result<Vec<_>>>()?;
        let all = Interface::all()?;
        if !named {
            interfaces = all.iter().filter(|interface| !interface.is_loopback()).cloned().collect();
        }
        let mut checks = Vec::from(host().map(|finding| SubjectFinding { subject: "host".into(), finding }));
        for interface in &interfaces {
            let device = Device::read(&interface.name);
            let findings = advice::examine(interface, &device);
            let expected = if findings[0].level == Severity::Ok { Mode::Native } else { Mode::Generic };
            let answers = answers::examine(interface, &device, &all, interface.program.map_or(expected, |it| it.0));
            checks.extend(findings.into_iter().chain([answers, program(interface)]).map(|mut finding| {
                // Nobody may want to limit this one.
                finding.level = finding.level.min(if named { Severity::Failure } else { Severity::Warning });
                SubjectFinding { subject: interface.name.clone(), finding }
            }));
        }
        let failures = checks.iter().filter(|check| check.finding.level == Severity::Failure).count();
        output.report(&serde_json::json!({ "ok": failures == 0, "checks": checks }), |_| render(&checks))?;
        ensure!(failures == 0, "{} failed", counted(failures, "check"));
        Ok(())
    }
}

fn host() -> [Finding; 5] {
    let required = |check, outcome: Result<()>, ok: String| match outcome {
        Ok(()) => Finding::ok(check, ok),
        Err(error) => {
            let Hinted { message, fixes, .. } = Hinted::of(&error);
            Finding::failure(check, message, fixes.into_iter().next())
        }
    };
    let pins = if requirements::has_bpf_file_system() {
        Finding::ok("bpffs", format!("the BPF file system is at {BPF_FILE_SYSTEM}"))
    } else {
        let fix = format!("sudo mount -t bpf bpf {BPF_FILE_SYSTEM}");
        Finding::warning("bpffs", "the BPF file system is not mounted; `run` will try to mount it", fix)
    };
    [
        required("kernel", requirements::kernel(), format!("Linux {}", requirements::kernel_release())),
        required("privileges", requirements::privileges(), "enough to load and attach".into()),
        pins,
        requirements::btf(),
        requirements::jit(),
    ]
}

fn program(interface: &Interface) -> Finding {
    match (advice::program(interface, program_name), interface.program) {
        (Some((_, Some(name))), Some((mode, _))) if name == "limiter" => {
            Finding::ok("program", format!("limiter is attached, in {mode} mode"))
        }
        // `run` falls back to tc mode.
        (Some((finding, _)), _) => Finding { level: Severity::Warning, ..finding },
        (None, _) => Finding::ok("program", "no XDP program is attached"),
    }
}

fn render(checks: &[SubjectFinding]) -> String {
    let mut lines = Vec::new();
    for group in checks.chunk_by(|a, b| a.subject == b.subject) {
        lines.push(group[0].subject.clone());
        for SubjectFinding { finding, .. } in group {
            let level = ["ok", "WARN", "FAIL"][finding.level as usize];
            let text = finding.hinted().to_string().replace('\n', "\n                  ");
            lines.push(format!("  {level:<4}  {:<10}  {text}", finding.check));
        }
    }
    lines.join("\n")
}
