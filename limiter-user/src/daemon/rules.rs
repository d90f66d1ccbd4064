//! The running configuration: a file's text, the flags of `run`, and the changes made since.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use toml_edit::{Array, DocumentMut, Table};

use crate::{
    config::{
        Config, MAX_FILE_BYTES, Problem, Rule,
        edit::{self, Keys},
        redact::redact,
    },
    files::{self, Editable},
    types::{
        error::Hinted,
        text::{bare, nearest, quoted},
    },
};

/// The name of the rule that the flags of `run` make.
const FLAG_RULE: &str = "default";

/// What `run` was given, and what the fleet has published.
#[derive(Clone, Debug, Default)]
pub struct Origin {
    /// The absolute path of the configuration file.
    pub file: Option<PathBuf>,
    /// These replace the file's interfaces.
    pub interfaces: Vec<String>,
    pub flags: Keys,
    pub published: Arc<[Rule]>,
    /// This is where sshd has been found to listen.
    pub ssh_ports: Vec<u16>,
}

/// A `set --for` or an `unset --for`.
#[derive(Clone, Debug)]
struct Override {
    rule: Option<Table>,
    until: Instant,
}

/// Every change makes a new value, so one that fails further on leaves nothing behind.
#[derive(Clone, Debug)]
pub struct Running {
    pub config: Config,
    origin: Origin,
    /// The text without the overrides, and with them.
    permanent: String,
    text: String,
    overrides: BTreeMap<String, Override>,
}

/// The configuration file's bytes without a change, and with it.
#[derive(Debug)]
pub struct FileEdit {
    pub path: PathBuf,
    pub before: Vec<u8>,
    pub after: Vec<u8>,
}

impl FileEdit {
    pub fn changes_file(&self) -> bool {
        self.before != self.after
    }
}

fn document(text: &str) -> Result<DocumentMut, Problem> {
    Ok(text.parse()?)
}

fn changed(text: &str, name: &str, old: Option<&Table>, new: Option<&Table>) -> Result<String, Problem> {
    let mut document = document(text)?;
    edit::change(&mut document, name, old, new);
    Ok(edit::with_line_ends_of(text, &document.to_string()))
}

impl Running {
    pub fn load(origin: Origin) -> Result<Self> {
        Self::read(origin, BTreeMap::new())
    }

    /// Reads the file again. What was set for a while stays for that while.
    pub fn reloaded(&self) -> Result<Self> {
        if self.origin.file.is_none() {
            bail!(
                Hinted::new("there is no file to reload, as the daemon was started with flags alone")
                    .fix("change its rules with `set`")
            );
        }
        Self::read(self.origin.clone(), self.overrides.clone())
    }

    fn read(origin: Origin, overrides: BTreeMap<String, Override>) -> Result<Self> {
        let mut text = String::new();
        if let Some(path) = &origin.file {
            text = files::read(path, MAX_FILE_BYTES)?;
            if origin.flags == Keys::default() && overrides.is_empty() {
                return Self::new(origin.clone(), text.clone(), overrides)
                    .map_err(|problem| problem.in_file(path.display(), &text));
            }
            Config::parse(&text).map_err(|problem| problem.in_file(path.display(), &text))?;
        }
        if origin.flags != Keys::default() {
            let old = edit::rule(&mut document(&text)?, FLAG_RULE);
            text = changed(&text, FLAG_RULE, old.as_ref(), Some(&origin.flags.over(FLAG_RULE, old.as_ref())))?;
        }
        Ok(Self::new(origin, text, overrides)?)
    }

    fn new(origin: Origin, permanent: String, overrides: BTreeMap<String, Override>) -> Result<Self, Problem> {
        let mut text = permanent.clone();
        if !overrides.is_empty() {
            let mut document = document(&permanent)?;
            overrides
                .iter()
                .for_each(|(name, Override { rule, .. })| edit::change(&mut document, name, None, rule.as_ref()));
            text = document.to_string();
        }
        let mut config = Config::parse(&text)?;
        if !origin.interfaces.is_empty() {
            config.interfaces.clone_from(&origin.interfaces);
        }
        config.add_ssh_ports(&origin.ssh_ports);
        config.check_fleet()?;
        if config.fleet.is_some() {
            config.adopt(&origin.published)?;
        }
        Ok(Self { config, origin, permanent, text, overrides })
    }

    /// Gives the same with these as the fleet's rules.
    pub fn with_published(&self, rules: Vec<Rule>) -> Result<Self, Problem> {
        if rules.is_empty() && self.origin.published.is_empty() {
            return Ok(self.clone());
        }
        Self::new(
            Origin { published: rules.into(), ..self.origin.clone() },
            self.permanent.clone(),
            self.overrides.clone(),
        )
    }

    /// Gives the same with these among the management ports, unless that changes nothing.
    pub fn with_ssh_ports(&self, mut ssh_ports: Vec<u16>) -> Result<Option<Self>, Problem> {
        ssh_ports.retain(|&port| port != 22);
        if !self.config.finds_management || ssh_ports == self.origin.ssh_ports {
            return Ok(None);
        }
        Self::new(Origin { ssh_ports, ..self.origin.clone() }, self.permanent.clone(), self.overrides.clone()).map(Some)
    }

    /// Lays `keys` over the rule as it runs, or with none removes it. A permanent change is laid over the saved rule
    /// too, and what was set for a while still undoes itself. Only a rule that was never saved is saved whole.
    pub fn edited(
        &self,
        name: &str,
        keys: Option<&Keys>,
        duration: Option<Duration>,
    ) -> Result<(Self, Option<FileEdit>)> {
        let name = &*bare(name);
        ensure!(keys.is_none_or(|keys| keys.0.iter().all(|(key, _)| key != "name")), "a rule cannot be renamed");
        if self.config.rules.iter().any(|rule| rule.name == name && rule.published.is_some()) {
            bail!(
                Hinted::new(format!("rule {} is the fleet's", quoted(name)))
                    .fix("change it in the fleet's file, and run `fleet apply`")
            );
        }
        let saved = edit::rule(&mut document(&self.permanent)?, name);
        let current = self.overrides.get(name).and_then(|change| change.rule.clone()).or_else(|| saved.clone());
        // A mistyped name must not make a rule on all traffic.
        let names_traffic = |keys: &Keys| keys.0.iter().any(|(key, values)| key == "match" && values != &[""]);
        if current.is_none() && keys.is_none_or(|keys| !names_traffic(keys) && !self.config.rules.is_empty()) {
            let hint = nearest(name, self.config.rules.iter().map(|rule| rule.name.as_str()));
            let hint = hint.map(|hint| format!("; did you mean {}?", quoted(hint))).unwrap_or_default();
            let fix = keys.map(|_| "to make a new rule, give --match, which may be `all`");
            bail!(
                fix.into_iter()
                    .fold(Hinted::new(format!("there is no rule named {}{hint}", quoted(name))), Hinted::fix)
            );
        }
        let rule = keys.map(|keys| keys.over(name, current.as_ref()));

        let (mut origin, mut overrides) = (self.origin.clone(), self.overrides.clone());
        if let Some(duration) = duration {
            let until = Instant::now().checked_add(duration).context("that is too long a time")?;
            overrides.insert(name.into(), Override { rule, until });
            return Ok((Self::new(origin, self.permanent.clone(), overrides)?, None));
        }
        let temporary = overrides.remove(name).filter(|change| change.rule.is_some());
        let running = rule;
        let rule = keys.zip(saved.as_ref()).map(|(keys, saved)| keys.over(name, Some(saved))).or(running.clone());
        let text = |rule: &Option<Table>| rule.as_ref().map(Table::to_string);
        if let Some(Override { until, .. }) = temporary.filter(|_| text(&running) != text(&rule)) {
            overrides.insert(name.into(), Override { rule: running, until });
        }
        // Once the flags' rule is saved, the file speaks for it.
        let flags = if name == FLAG_RULE { std::mem::take(&mut origin.flags) } else { Keys::default() };
        let next = Self::new(origin, changed(&self.permanent, name, saved.as_ref(), rule.as_ref())?, overrides)?;
        let save = |path: &PathBuf| {
            let file = Editable::read(path, MAX_FILE_BYTES)?;
            let mut text = next.permanent.clone();
            if file.text != self.permanent {
                let old = saved.as_ref().filter(|_| flags == Keys::default());
                let located = |problem: Problem, text: &str| {
                    problem.in_file(path.display(), text).context("the change cannot be saved")
                };
                text = changed(&file.text, name, old, rule.as_ref()).map_err(|problem| located(problem, &file.text))?;
                Config::parse(&text).map_err(|problem| located(problem, &text))?;
            }
            anyhow::Ok(FileEdit { path: path.clone(), before: file.encode(&file.text), after: file.encode(&text) })
        };
        let save = self.origin.file.as_ref().map(save).transpose()?;
        Ok((next, save))
    }

    /// Says when the first override runs out.
    pub fn next_expiry(&self) -> Option<Instant> {
        self.overrides.values().map(|change| change.until).min()
    }

    pub fn expiry(&self, name: &str) -> Option<Instant> {
        self.overrides.get(name).map(|change| change.until)
    }

    /// Gives the same without the overrides that have run out by `now`, and their names.
    pub fn expired(&self, now: Instant) -> Result<(Self, Vec<String>)> {
        let (kept, gone): (BTreeMap<_, _>, _) =
            self.overrides.clone().into_iter().partition(|(_, change)| change.until > now);
        Ok((Self::new(self.origin.clone(), self.permanent.clone(), kept)?, gone.into_keys().collect()))
    }

    /// Gives the configuration that will be left when every override has run out, if that is another.
    pub fn without_overrides(&self) -> Option<Result<Config, Problem>> {
        (!self.overrides.is_empty()).then(|| Config::parse(&self.permanent))
    }

    /// Gives what list files are relative to.
    pub fn folder(&self) -> &Path {
        self.origin.file.as_deref().and_then(Path::parent).unwrap_or(Path::new("/"))
    }

    /// Gives a problem that was found after parsing, with its place in the file if the text is the file's.
    pub fn explain(&self, problem: &Problem) -> anyhow::Error {
        match &self.origin.file {
            Some(path) if files::read(path, MAX_FILE_BYTES).is_ok_and(|text| text == self.text) => {
                problem.in_file(path.display(), &self.text)
            }
            _ => anyhow!("{problem}"),
        }
    }

    /// Gives text that loads as this configuration, from any folder, but for its secrets.
    pub fn printed(&self) -> Result<String> {
        let mut document = document(&self.text)?;
        if !self.origin.interfaces.is_empty() {
            edit::assign(document.as_table_mut(), "interfaces", Array::from_iter(&self.origin.interfaces).into());
        }
        for (key, paths) in [("allow_files", &self.config.allow_files), ("block_files", &self.config.block_files)] {
            if paths.iter().any(|path| path.is_relative()) {
                let absolute = paths.iter().map(|path| self.folder().join(path).to_string_lossy().into_owned());
                edit::assign(document.as_table_mut(), key, Array::from_iter(absolute).into());
            }
        }
        if let Some((fleet, table)) = self.config.fleet.as_ref().zip(document.remove("fleet")) {
            let mut printed = Table::from_iter([("url", fleet.url.to_string()), ("name", fleet.name.clone())]);
            printed.extend(fleet.host.clone().map(|host| ("host", host)));
            let files = fleet.files.relative_to(self.folder());
            printed.extend(files.named().map(|(key, path)| (key, path.to_string_lossy().into_owned())));
            printed.set_position(table.as_table().and_then(Table::position));
            document.insert("fleet", printed.into());
        }
        redact(&mut document);
        Ok(document.to_string())
    }
}
