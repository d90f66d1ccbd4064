//! The running configuration: a file's text, the flags of `run`, and the changes made since.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use toml_edit::{DocumentMut, Table};

use crate::{
    config::{
        self, Config, ConfigChanges, MAX_FILE_BYTES, Problem, Rule, Texts,
        edit::{self, Keys},
    },
    files::Editable,
    types::{
        error::Hinted,
        text::{bare, nearest, quoted},
    },
};

/// The name of the rule that the flags of `run` make.
const FLAG_RULE: &str = "default";
const UNSAVED: &str = "the change cannot be saved";

/// What `run` was given, what the fleet has published, and what the daemon has found.
#[derive(Clone, Debug, Default)]
pub struct Origin {
    /// The absolute path of the configuration file.
    pub file: Option<PathBuf>,
    /// This stands in for the file's text if there is none.
    pub text: String,
    /// These replace the file's interfaces.
    pub interfaces: Vec<String>,
    pub flags: Keys,
    pub published: Arc<[Rule]>,
    pub attack_rules: Arc<[Rule]>,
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
    /// The files without the overrides, and with them.
    permanent: Texts,
    texts: Texts,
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

/// Gives the index of the file that holds a rule, or else of the main one, and the rule as it stands there.
fn holder(texts: &Texts, name: &str) -> Result<(usize, Option<Table>), Problem> {
    for (index, file) in texts.0.iter().enumerate() {
        if let Some(rule) = edit::rule(&mut document(&file.text)?, name) {
            return Ok((index, Some(rule)));
        }
    }
    Ok((0, None))
}

/// Makes the change from `old` to `new` in one of the files.
fn changed(
    mut texts: Texts,
    index: usize,
    name: &str,
    old: Option<&Table>,
    new: Option<&Table>,
) -> Result<Texts, Problem> {
    let text = &mut texts.0[index].text;
    let mut document = document(text)?;
    edit::change(&mut document, name, old, new);
    *text = edit::with_line_ends_of(text, &document.to_string());
    Ok(texts)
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

    /// Gives what would change if these were its files.
    pub fn compared(&self, texts: Texts) -> Result<ConfigChanges> {
        ensure!(!texts.0.is_empty(), "there is no file to compare");
        Ok(ConfigChanges::between(
            &self.config,
            &Self::over(texts, self.origin.clone(), self.overrides.clone())?.config,
        ))
    }

    fn read(origin: Origin, overrides: BTreeMap<String, Override>) -> Result<Self> {
        Self::over(
            origin.file.as_deref().map(Texts::read).transpose()?.unwrap_or(Texts::of(&origin.text)),
            origin,
            overrides,
        )
    }

    /// Lays the flags and the overrides over the files.
    fn over(mut texts: Texts, origin: Origin, overrides: BTreeMap<String, Override>) -> Result<Self> {
        if origin.flags == Keys::default() && overrides.is_empty() {
            return Self::new(origin, texts.clone(), overrides).map_err(|problem| texts.locate(&problem));
        }
        Config::read(&texts).map_err(|problem| texts.locate(&problem))?;
        if origin.flags != Keys::default() {
            let (index, old) = holder(&texts, FLAG_RULE)?;
            texts = changed(texts, index, FLAG_RULE, old.as_ref(), Some(&origin.flags.over(FLAG_RULE, old.as_ref())))?;
        }
        Ok(Self::new(origin, texts, overrides)?)
    }

    fn new(origin: Origin, permanent: Texts, overrides: BTreeMap<String, Override>) -> Result<Self, Problem> {
        let (mut texts, mut unplaced) = (permanent.clone(), overrides.clone());
        // The main file comes last, and takes the rules that no other has.
        for (index, file) in texts.0.iter_mut().enumerate().rev().take_while(|_| !overrides.is_empty()) {
            let mut document = document(&file.text)?;
            unplaced.retain(|name, Override { rule, .. }| {
                let is_here = index == 0 || edit::rule(&mut document, name).is_some();
                is_here.then(|| edit::change(&mut document, name, None, rule.as_ref())).is_none()
            });
            file.text = document.to_string();
        }
        let mut config = Config::read(&texts)?;
        if !origin.interfaces.is_empty() {
            config.interfaces.clone_from(&origin.interfaces);
        }
        config.add_ssh_ports(&origin.ssh_ports);
        config.check_fleet()?;
        if config.fleet.is_some() {
            config.adopt(&origin.published)?;
        }
        config.add_attack_rules(&origin.attack_rules);
        Ok(Self { config, origin, permanent, texts, overrides })
    }

    pub fn with_attack_rules(&self, rules: Vec<Rule>) -> Result<Self, Problem> {
        Self::new(
            Origin { attack_rules: rules.into(), ..self.origin.clone() },
            self.permanent.clone(),
            self.overrides.clone(),
        )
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
        if self.config.rules.iter().any(|rule| rule.name == name && rule.attack.is_some()) {
            bail!(
                Hinted::new(format!("rule {} is against an attack, and follows that by itself", quoted(name)))
                    .fix("lift it with `unset`")
                    .fix("set a rule under another name")
            );
        }
        let (index, saved) = holder(&self.permanent, name)?;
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
        let next =
            Self::new(origin, changed(self.permanent.clone(), index, name, saved.as_ref(), rule.as_ref())?, overrides)?;
        let save = |main: &PathBuf| {
            let path = &self.permanent.0[index].path;
            let file = Editable::read(path, MAX_FILE_BYTES)?;
            let mut text = next.permanent.0[index].text.clone();
            // Edits may wait in the files for the next reload, and the change must fit those too.
            let mut on_disk = Texts::read(main).context(UNSAVED)?;
            if on_disk != self.permanent || file.text != self.permanent.0[index].text {
                let place = on_disk.0.iter().position(|own| own.path == *path);
                let place = place.with_context(|| format!("{UNSAVED}: {} is no longer included", path.display()))?;
                on_disk.0[place].text.clone_from(&file.text);
                let old = saved.as_ref().filter(|_| flags == Keys::default());
                let unparsed = |problem: Problem| problem.in_file(path.display(), &file.text).context(UNSAVED);
                let mut edited = changed(on_disk, place, name, old, rule.as_ref()).map_err(unparsed)?;
                Config::read(&edited).map_err(|problem| edited.locate(&problem).context(UNSAVED))?;
                text = edited.0.swap_remove(place).text;
            }
            anyhow::Ok(FileEdit { path: path.clone(), before: file.encode(&file.text), after: file.encode(&text) })
        };
        let save = self.origin.file.as_ref().map(save).transpose()?;
        Ok((next, save))
    }

    /// Says whether it has other rules or settings, or other times at which those change.
    pub fn differs_from(&self, other: &Self) -> bool {
        let deadlines = |running: &Self| Vec::from_iter(running.overrides.values().map(|change| change.until));
        !ConfigChanges::between(&self.config, &other.config).is_empty() || deadlines(self) != deadlines(other)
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
        (!self.overrides.is_empty()).then(|| Config::read(&self.permanent))
    }

    /// Gives what list files are relative to.
    pub fn folder(&self) -> &Path {
        self.origin.file.as_deref().and_then(Path::parent).unwrap_or(Path::new("/"))
    }

    /// Gives a problem that was found after parsing, with its place in the file if the text is the file's.
    pub fn explain(&self, problem: &Problem) -> anyhow::Error {
        match &self.origin.file {
            Some(path) if Texts::read(path).is_ok_and(|texts| texts == self.texts) => self.texts.locate(problem),
            _ => anyhow!("{problem}"),
        }
    }

    /// Gives text that loads as this configuration, from any folder, but for its secrets.
    pub fn printed(&self) -> Result<String> {
        config::printed(&self.texts, &self.config, self.folder(), &self.origin.interfaces)
    }
}
