//! Finds passwords in URLs and in lines of the file, so that neither is ever shown with one.
//!
//! The text may be malformed, so in doubt more is hidden rather than less.

use std::ops::Range;

pub(crate) const MASK: &str = "***";

/// The byte ranges of literal passwords, in order and apart. A lone `${VAR}` is no secret.
pub(crate) fn passwords(text: &str) -> Vec<Range<usize>> {
    let mut found = parameter_passwords(text);
    found.extend(userinfo_password(text));
    found.retain(|range| !range.is_empty() && !is_variable(&text[range.clone()]));
    found.sort_by_key(|range| range.start);
    found.dedup_by(|next, kept| {
        let overlaps = next.start <= kept.end;
        if overlaps {
            kept.end = kept.end.max(next.end);
        }
        overlaps
    });
    found
}

pub(crate) fn redact(text: &str) -> String {
    let mut shown = String::new();
    let mut from = 0;
    for password in passwords(text) {
        shown.extend([&text[from..password.start], MASK]);
        from = password.end;
    }
    shown + &text[from..]
}

/// Runs to the last `@`, because people leave `@` and `/` in passwords unescaped.
fn userinfo_password(text: &str) -> Option<Range<usize>> {
    let userinfo = &text[..text.rfind('@')?];
    let mut colon = userinfo.find(':')?;
    if userinfo[colon..].starts_with("://") {
        colon += 1 + userinfo[colon + 1..].find(':')?;
    }
    Some(colon + 1..userinfo.len())
}

fn parameter_passwords(text: &str) -> Vec<Range<usize>> {
    const KEY: &str = "password";
    let lowercase = text.to_ascii_lowercase();
    // Outside a URL's query, `&` is just another character of the password.
    let query = text.find('?').unwrap_or(text.len());
    let mut found = Vec::new();
    let mut from = 0;
    while let Some(key) = lowercase[from..].find(KEY) {
        from += key + KEY.len();
        let Some(value) = text[from..].trim_start().strip_prefix('=') else { continue };
        let start = text.len() - value.trim_start().len();
        let value = &text[start..];
        let length = if from > query { value.find('&') } else { None };
        from = start + length.unwrap_or_else(|| value.trim_end_matches(['"', '\'']).len());
        found.push(start..from);
    }
    found
}

fn is_variable(text: &str) -> bool {
    text.strip_prefix("${").and_then(|rest| rest.strip_suffix('}')).is_some_and(is_variable_name)
}

pub(crate) fn is_variable_name(name: &str) -> bool {
    name.starts_with(|c: char| !c.is_ascii_digit())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}
