//! `limiter check`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Args;
use limiter_ebpf::{abi::policy::Bank, base::time::Nanos};

use super::client::Client;
use crate::{
    api::protocol::{Done, Request},
    compile::{
        self, ListInput, Target,
        lists::{BulkList, Listings},
    },
    config::{Config, ConfigChanges, DEFAULT_FILE, Texts},
    linux::{host, instance::Instance},
    lists::{configured::ConfiguredLists, entries::Kind, feed::FeedCopies},
    state::layout::Layout,
};

#[derive(Debug, Args)]
pub struct CheckArgs {
    #[arg(default_value = DEFAULT_FILE)]
    file: PathBuf,
}

impl CheckArgs {
    /// The interfaces are not looked for, since the file may be meant for another host.
    pub fn run(self, client: Client) -> Result<Done> {
        let (texts, config, lists) = load(&self.file, client.0)?;
        let mut warnings = Vec::from_iter(config.rules.iter().filter_map(|rule| rule.sparing(&config.management)));
        warnings.extend(lists.unfetched(&config));
        if lists.len(Kind::Block) > 0 {
            warnings.extend(lists.lock_outs(&host::protected::discover(&config)?));
        }
        // Only root can ask the daemon, and the file need not suit it.
        let changes: Option<ConfigChanges> = client.try_call(&Request::Compare { texts }).ok().flatten();
        let comparison = match &changes {
            None => String::new(),
            Some(changes) if changes.is_empty() => "\nthe daemon runs with the same".into(),
            Some(changes) => format!("\nagainst what the daemon runs with:{changes}"),
        };
        let changed = changes.as_ref().is_some_and(|changes| !changes.is_empty());
        Ok(Done { message: format!("valid: {}{comparison}", lists.summary(&config)), warnings, changed, changes })
    }
}

/// Gives a configuration that is known to compile, and its lists. Of a URL, it reads the instance's copy if it can.
pub fn load(file: &Path, instance: &Instance) -> Result<(Texts, Config, ConfiguredLists)> {
    let texts = Texts::read(file)?;
    let config = Config::read(&texts).map_err(|problem| texts.locate(&problem))?;
    let lists = ConfiguredLists::read(&config, texts.folder(), &FeedCopies::new(&instance.store()))?;
    // Whether rules overlap can depend on what their lists hold.
    let mut listed = Listings::default();
    let members = lists.named.members(&config.classified_lists(), Nanos(0), &mut listed)?;
    let input = ListInput { bulk: BulkList::new(listed, &members.names).index, ..ListInput::default() };
    let compiled = compile::compile(&config, &input, &Target::default(), &Layout::default(), Bank::FIRST);
    compiled.map_err(|problem| texts.locate(&problem))?;
    Ok((texts, config, lists))
}
