//! Which packets a rule applies to.

use super::{AddressRange, Problem, Traffic, section::Section};

/// An empty list leaves its side open.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Scope {
    pub traffic: Vec<Traffic>,
    pub from: Vec<AddressRange>,
    pub to: Vec<AddressRange>,
    pub except: Vec<AddressRange>,
}

impl Scope {
    pub(super) fn read(section: &Section) -> Result<Self, Problem> {
        let scope = Self {
            traffic: Traffic::list(section, "match")?,
            from: section.words("from", str::parse)?,
            to: section.words("to", str::parse)?,
            except: section.words("except", str::parse)?,
        };
        for (key, empty) in
            [("match", scope.traffic.is_empty()), ("from", scope.from.is_empty()), ("to", scope.to.is_empty())]
        {
            if empty && section.has(key) {
                return Err(
                    section.problem(key, "an empty list could mean everything or nothing; fill it or remove it")
                );
            }
        }
        Ok(scope)
    }

    /// One line for people, like `udp/53 from 10.0.0.0/8 +2`.
    pub fn summary(&self) -> String {
        fn some<T: ToString>(items: &[T], shown: usize) -> String {
            let list = items.iter().take(shown).map(T::to_string).collect::<Vec<_>>().join(",");
            if items.len() > shown { format!("{list} +{}", items.len() - shown) } else { list }
        }
        let mut summary = if self.traffic.is_empty() { "all".into() } else { some(&self.traffic, 3) };
        for (word, ranges) in [("from", &self.from), ("to", &self.to), ("except", &self.except)] {
            if !ranges.is_empty() {
                summary += &format!(" {word} {}", some(ranges, 1));
            }
        }
        summary
    }
}
