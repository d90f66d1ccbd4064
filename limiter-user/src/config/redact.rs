//! Takes out of a configuration what may be a secret.

use toml_edit::{
    Array, DocumentMut, Formatted, Item, KeyMut, Table, Value,
    visit_mut::{self, VisitMut},
};

const REDACTED: &str = "REDACTED";

/// Removes every comment, and whatever in the URL of a check or a list could be a token.
pub fn redact(document: &mut DocumentMut) {
    Redactor.visit_document_mut(document);
    document.set_trailing("");
}

struct Redactor;

impl VisitMut for Redactor {
    fn visit_table_mut(&mut self, table: &mut Table) {
        table.decor_mut().clear();
        visit_mut::visit_table_mut(self, table);
    }

    fn visit_table_like_kv_mut(&mut self, mut key: KeyMut<'_>, item: &mut Item) {
        key.leaf_decor_mut().clear();
        key.dotted_decor_mut().clear();
        if let Some(Value::String(url)) = item.as_value_mut().filter(|_| key.get() == "url") {
            *url = Formatted::new(without_tokens(url.value()));
        }
        visit_mut::visit_table_like_kv_mut(self, key, item);
    }

    fn visit_value_mut(&mut self, value: &mut Value) {
        value.decor_mut().clear();
        value.as_inline_table_mut().into_iter().for_each(|table| table.set_trailing(""));
        visit_mut::visit_value_mut(self, value);
    }

    fn visit_array_mut(&mut self, array: &mut Array) {
        array.fmt();
        visit_mut::visit_array_mut(self, array);
    }
}

/// Of an HTTP URL's path, words such as `health` and `v2` stay. Of its query only the names do, and no user.
pub fn without_tokens(url: &str) -> String {
    let parts = url.trim().split_once("://").filter(|(scheme, _)| scheme.to_lowercase().starts_with("http"));
    let Some((scheme, rest)) = parts else { return url.into() };
    let (host, rest) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    let host = host.rsplit('@').next().unwrap_or(host);
    let rest = rest.split('#').next().unwrap_or("");
    let (path, query) = rest.split_once('?').map_or((rest, None), |(path, query)| (path, Some(query)));
    let is_word = |word: &str| {
        let is_numbered = matches!(word.strip_suffix(|last: char| last.is_ascii_digit()), Some("ipv" | "level"));
        word.len() <= 3 || is_numbered || word.len() <= 12 && word.bytes().all(|byte| byte.is_ascii_lowercase())
    };
    let is_plain = |segment: &str| segment.len() <= 35 && segment.split(['-', '_', '.']).all(is_word);
    let path: Vec<_> = path.split('/').map(|segment| if is_plain(segment) { segment } else { REDACTED }).collect();
    let hide = |pair: &str| pair.split_once('=').map_or(REDACTED.into(), |(name, _)| format!("{name}={REDACTED}"));
    let query = query.map(|query| format!("?{}", query.split('&').map(hide).collect::<Vec<_>>().join("&")));
    format!("{scheme}://{host}{}{}", path.join("/"), query.unwrap_or_default())
}
