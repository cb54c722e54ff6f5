//! What does not carry over from publications and subscriptions, and what is to be dropped.

use std::collections::BTreeSet;

use toklat_postgres::import::Publication;
use toklat_protocol::TableName;

use super::discovery::Topology;
use super::quoted;

const ALWAYS: &str = "Every site takes writes. When two change one row, the latest change wins and \
    the other is logged, unless a [[table]] entry says otherwise; see docs/conflicts.md";

/// `names` are those of the databases as sites.
pub fn differences(topology: &Topology, names: &[&str]) -> Vec<String> {
    let mut notes = vec![ALWAYS.to_owned()];
    let tables: BTreeSet<&TableName> =
        topology.publications().flat_map(|(_, p)| &p.tables).collect();
    for from in 0..names.len() {
        let others = (0..names.len()).filter(|to| *to != from);
        notes.extend(others.filter_map(|to| new_flow(topology, names, &tables, (from, to))));
    }
    for (site, publication) in topology.publications() {
        notes.extend(of_publication(publication, names[site]));
    }
    for link in &topology.links {
        let subscription = topology.subscription(link);
        let title = format!("Subscription {} at {}", subscription.name, names[link.subscriber]);
        if !subscription.is_enabled {
            notes.push(format!(
                "{title} is disabled: enable it, so that it can catch up before the move"
            ));
        }
        if subscription.is_syncing {
            notes.push(format!("{title} is still copying tables: let it finish before the move"));
        }
    }
    for (site, name) in names.iter().enumerate() {
        notes.extend(of_database(topology, site, name, &tables));
    }
    notes
}

fn listed<'a>(tables: impl Iterator<Item = &'a &'a TableName>) -> Option<String> {
    Some(tables.map(ToString::to_string).collect::<Vec<_>>().join(", "))
        .filter(|list| !list.is_empty())
}

fn new_flow(
    topology: &Topology,
    names: &[&str],
    tables: &BTreeSet<&TableName>,
    (from, to): (usize, usize),
) -> Option<String> {
    let links = || topology.links.iter().filter(|link| link.subscriber == to);
    let is_carried = |(site, publication): &(usize, &Publication)| {
        *site == from && links().any(|link| topology.carries(link, from, publication))
    };
    let carried: BTreeSet<&TableName> =
        topology.publications().filter(is_carried).flat_map(|(_, p)| &p.tables).collect();
    let is_reverse =
        topology.links.iter().any(|link| (link.publisher, link.subscriber) == (to, from));
    let (from, to, new) = (names[from], names[to], listed(tables.difference(&carried))?);
    Some(match (carried.is_empty(), is_reverse) {
        (true, true) => format!(
            "The one-way link from {to} to {from} becomes two-way: writes at {from} will reach {to}"
        ),
        (true, false) => {
            format!("Writes at {from} will reach {to}, which has no subscription to it")
        }
        (false, _) => format!("Writes at {from} will reach {to} for these tables too: {new}"),
    })
}

fn of_publication(publication: &Publication, site: &str) -> Vec<String> {
    let title = format!("Publication {} at {site}", publication.name);
    let mut notes = Vec::new();
    if !publication.omitted.is_empty() {
        notes.push(format!(
            "{title} leaves out {}, which will be replicated",
            publication.omitted.join(", ")
        ));
    }
    if publication.is_via_root {
        notes.push(format!(
            "{title} publishes partitions as their root; every site will need the same partitions"
        ));
    }
    for table in &publication.listed {
        let name = &table.name;
        if let Some(filter) = &table.row_filter {
            notes.push(format!(
                "{title} has the row filter {filter} on {name}; all its rows will be replicated"
            ));
        }
        if table.has_column_list {
            notes.push(format!(
                "{title} has a column list on {name}; all its columns will be replicated, and every site needs them"
            ));
        }
    }
    notes
}

fn of_database(
    topology: &Topology,
    site: usize,
    name: &str,
    tables: &BTreeSet<&TableName>,
) -> Vec<String> {
    let database = &topology.databases[site];
    let mut notes = Vec::new();
    if let Some(missing) =
        listed(tables.iter().filter(|table| !database.found.tables.contains(table)))
    {
        notes.push(format!(
            "Site {name} lacks these tables; create them, or exclude them in the file: {missing}"
        ));
    }
    let links = || topology.links.iter().filter(|link| link.publisher == site);
    for publication in &database.found.publications {
        if !links().any(|link| topology.carries(link, site, publication)) {
            notes.push(format!(
                "Publication {} at {name} has no known subscriber, and is not imported",
                publication.name
            ));
        }
    }
    for slot in &database.found.slots {
        if !links().any(|link| topology.subscription(link).slot.as_ref() == Some(slot)) {
            notes.push(format!(
                "Slot {slot} at {name} has a reader that is not imported, and may need publications that are \
                 dropped below; if it is a subscriber, import again with its URL"
            ));
        }
    }
    if database.was_followed {
        notes.push(format!("The url of {name} is a subscription's; `toklat check --grants` tells what its role lacks"));
    }
    notes
}

/// Each statement with its database, in the order to run them.
pub fn removals(topology: &Topology) -> Vec<(usize, String)> {
    let subscriptions = topology.links.iter().map(|link| {
        (
            link.subscriber,
            format!("DROP SUBSCRIPTION {};", quoted(&topology.subscription(link).name)),
        )
    });
    let publications = topology
        .publications()
        .map(|(site, p)| (site, format!("DROP PUBLICATION {};", quoted(&p.name))));
    subscriptions.chain(publications).collect()
}
