//! Finds the databases that replicate to each other, by following subscriptions.

use std::path::Path;

use toklat_cluster_config::{Location, SiteUrl};
use toklat_postgres::import::{self, BuiltIn, Publication, Subscription};

use crate::cli::unless_any;
use crate::failure::Failure;

/// As many as a new cluster.toml can have.
const MOST_DATABASES: usize = 99;

pub struct Database {
    pub url: SiteUrl,
    pub found: BuiltIn,
    /// Its URL is a subscription's, and so is its role.
    pub was_followed: bool,
}

/// One subscription. The numbers are indexes.
pub struct Link {
    pub publisher: usize,
    pub subscriber: usize,
    subscription: usize,
}

#[derive(Default)]
pub struct Topology {
    pub databases: Vec<Database>,
    pub links: Vec<Link>,
}

impl Topology {
    pub async fn discover(urls: &[String]) -> Result<Topology, Failure> {
        let mut topology = Topology::default();
        for text in urls {
            let url = text.parse::<SiteUrl>().map_err(|error| Failure::Usage(error.to_string()))?;
            let Location::Postgres(resolved) =
                url.resolve(Path::new(".")).map_err(|error| Failure::Usage(error.to_string()))?
            else {
                return Err(Failure::Usage(format!(
                    "{url} is no PostgreSQL database; add it to cluster.toml afterwards"
                )));
            };
            let found = import::read(&resolved)
                .await
                .map_err(|fault| Failure::Failed(format!("{url}: {fault}")))?;
            topology.add(Database { url, found, was_followed: false });
        }
        let (mut problems, mut subscriber) = (Vec::new(), 0);
        while subscriber < topology.databases.len().min(MOST_DATABASES) {
            for subscription in 0..topology.databases[subscriber].found.subscriptions.len() {
                match topology.find_publisher(subscriber, subscription).await {
                    Ok(publisher) => {
                        topology.links.push(Link { publisher, subscriber, subscription })
                    }
                    Err(problem) => problems.push(problem),
                }
            }
            subscriber += 1;
        }
        if problems.is_empty() {
            problems.extend(topology.loners());
        }
        unless_any(problems).map(|()| topology)
    }

    /// Returns its index, which may be that of an earlier URL.
    fn add(&mut self, database: Database) -> usize {
        let known =
            self.databases.iter().position(|known| known.found.identity == database.found.identity);
        known.unwrap_or_else(|| {
            self.databases.push(database);
            self.databases.len() - 1
        })
    }

    async fn find_publisher(
        &mut self,
        subscriber: usize,
        subscription: usize,
    ) -> Result<usize, String> {
        let own = &self.databases[subscriber];
        let subscription = &own.found.subscriptions[subscription];
        // From this host, a name such as localhost can lead to another server.
        let serves_it = |found: &BuiltIn| {
            let has = |name: &String| found.publications.iter().any(|p| p.name == *name);
            found.identity != own.found.identity
                && subscription.publications.iter().all(has)
                && subscription.slot.iter().all(|slot| found.slots.contains(slot))
        };
        let cause = match &subscription.url {
            None => "this role may not read its connection string, or that names no host and user"
                .to_owned(),
            Some(text) => match (text.parse::<SiteUrl>(), import::read(text).await) {
                (Ok(url), Ok(found)) if serves_it(&found) => {
                    return Ok(self.add(Database { url, found, was_followed: true }));
                }
                (Ok(url), Ok(_)) => format!("from here, {url} lacks its slot or its publications"),
                (Err(error), _) => error.to_string(),
                (_, Err(fault)) => fault.to_string(),
            },
        };
        let candidates =
            self.databases.iter().enumerate().filter(|(_, known)| serves_it(&known.found));
        match candidates.collect::<Vec<_>>()[..] {
            [(only, _)] => Ok(only),
            _ => Err(format!(
                "cannot find the publisher of subscription {} at {}: {cause}\n\
                 Give the publisher's URL too, or connect to the subscriber as a superuser",
                subscription.name, own.url
            )),
        }
    }

    fn loners(&self) -> Vec<String> {
        let is_linked = |index: usize| {
            self.links.iter().any(|link| [link.publisher, link.subscriber].contains(&index))
        };
        let loners = self.databases.iter().enumerate().filter(|(index, _)| !is_linked(*index));
        let problem = |(_, Database { url, .. }): (usize, &Database)| {
            format!(
                "{url} has no subscription, and none of the others subscribes to it; give its subscribers' URLs"
            )
        };
        loners.map(problem).collect()
    }

    pub fn subscription(&self, link: &Link) -> &Subscription {
        &self.databases[link.subscriber].found.subscriptions[link.subscription]
    }

    /// Whether the link's subscription takes this publication of the database `publisher`.
    pub fn carries(&self, link: &Link, publisher: usize, publication: &Publication) -> bool {
        link.publisher == publisher
            && self.subscription(link).publications.contains(&publication.name)
    }

    /// Those that are subscribed to, each with its database.
    pub fn publications(&self) -> impl Iterator<Item = (usize, &Publication)> {
        let all = self.databases.iter().enumerate();
        let all = all.flat_map(|(index, database)| {
            database.found.publications.iter().map(move |p| (index, p))
        });
        all.filter(|(index, publication)| {
            self.links.iter().any(|link| self.carries(link, *index, publication))
        })
    }
}
