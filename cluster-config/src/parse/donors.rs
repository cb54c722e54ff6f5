//! Reads `copy_from` and `replace_rows`, which may name sites further down the file.

use std::collections::HashMap;

use super::members::Names;
use super::section::Section;
use super::tables::pattern;
use crate::Site;

pub(super) fn read<'a>(read: Vec<(Site, &Section<'a>)>, names: &Names<'a>) -> Vec<Site> {
    let (mut sites, sections): (Vec<_>, Vec<_>) = read.into_iter().unzip();
    for (site, section) in sites.iter_mut().zip(&sections) {
        let donor = section.get("copy_from");
        site.copy_from = donor.as_ref().and_then(|it| names.reference(it)).map(str::to_owned);
        let Some(field) = section.get("replace_rows") else { continue };
        if donor.is_none() && !section.misspells("copy_from") {
            let message = "`replace_rows` has no effect without `copy_from`".to_owned();
            field.refuse::<()>(message, "name the site to copy from, or remove it");
        }
        site.replace_rows = field.list().iter().flatten().filter_map(pattern).collect();
    }
    if let Some(index) = on_a_cycle(&sites)
        && let Some(field) = sections[index].get("copy_from")
    {
        field.refuse::<()>(
            format!("following `copy_from` from site {} leads back to it", sites[index].name),
            "remove `copy_from` from a site that has its rows already",
        );
    }
    sites
}

/// Walks from each site until it meets one that has been visited, so each is visited once.
fn on_a_cycle(sites: &[Site]) -> Option<usize> {
    let by_name: HashMap<&str, usize> = sites.iter().map(|site| &*site.name).zip(0..).collect();
    let mut first_walk = vec![None; sites.len()];
    (0..sites.len()).find_map(|walk| {
        let mut at = walk;
        while first_walk[at].is_none() {
            first_walk[at] = Some(walk);
            at = *by_name.get(sites[at].copy_from.as_deref()?)?;
        }
        (first_walk[at] == Some(walk)).then_some(at)
    })
}
