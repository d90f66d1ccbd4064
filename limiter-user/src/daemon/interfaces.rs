//! Follows the configured interfaces as they are renamed, deleted and made again.

use anyhow::{Result, ensure};

use crate::{host::Interface, kernel::Attachment, status::InterfaceStatus};

/// Each configured name, with the interface that it stands for now.
#[derive(Clone, Debug, Default)]
pub struct Bindings(Vec<(String, Option<Interface>)>);

impl Bindings {
    /// A name that is new must exist. One that was bound before stays with its interface through a rename, and may be
    /// missing for now.
    pub fn rebind(&self, names: &[String], attached: &[Attachment]) -> Result<Self> {
        ensure!(
            !names.is_empty(),
            "no interface is named\n  fix: limiter run eth0 …\n   or: interfaces = [\"eth0\"] at the top of the file"
        );
        let bind = |name: &String| {
            let interface = match self.0.iter().find(|(known, _)| known == name) {
                None => Some(Interface::require(name)?),
                Some((_, before)) => {
                    let held = before.as_ref().filter(|before| attached.iter().any(|link| link.index == before.index));
                    match (Interface::by_name(name)?, held) {
                        (None, Some(renamed)) => Interface::by_index(renamed.index)?,
                        // One that comes back with someone else's program is left to that, and holds up no change.
                        (Some(found), _)
                            if found.program.is_some() && attached.iter().all(|link| link.index != found.index) =>
                        {
                            None
                        }
                        (found, _) => found,
                    }
                }
            };
            Ok((name.clone(), interface))
        };
        names.iter().map(bind).collect::<Result<_>>().map(Self)
    }

    pub fn present(&self) -> Vec<Interface> {
        self.0.iter().filter_map(|(_, interface)| interface.clone()).collect()
    }

    pub fn missing(&self) -> Vec<&str> {
        self.0.iter().filter(|(_, interface)| interface.is_none()).map(|(name, _)| name.as_str()).collect()
    }

    pub fn status(&self, attached: &[Attachment]) -> Vec<InterfaceStatus> {
        let one = |(name, interface): &(String, Option<Interface>)| {
            let link =
                interface.as_ref().and_then(|interface| attached.iter().find(|link| link.index == interface.index));
            let (mode, note) = match link {
                Some(link) => (link.mode.to_string(), link.note.clone()),
                None => (
                    "detached".into(),
                    Some("it is gone or runs another XDP program, and is limited again when it is back".into()),
                ),
            };
            InterfaceStatus { name: interface.as_ref().map_or(name, |interface| &interface.name).clone(), mode, note }
        };
        self.0.iter().map(one).collect()
    }
}
