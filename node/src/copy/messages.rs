//! What the nodes of a new site and of its donor say to each other.

use serde::{Deserialize, Serialize};
use toklat_converge::{BaseId, ParkedRow};
use toklat_protocol::{Clock, Frontiers, Origin, Stored};
use toklat_site::{Batch, Description, Matching, Transfer};

/// For the node that runs `site`.
#[derive(Serialize, Deserialize)]
pub struct Call {
    pub site: String,
    pub request: Request,
}

impl Stored for Call {
    const NAME: &'static str = "a request for a copy";
    const VERSION: u8 = 1;
}

/// Each names its answers.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// [`Answer::Description`], of the tables that the site replicates.
    Describe,
    /// [`Answer::Beaten`], once the site has written a heartbeat and captured it.
    Beat,
    /// [`Answer::Reached`], if the trails there hold every change above this clock.
    Reach { since: Clock },
    /// [`Answer::Offer`], and then [`Answer::Rows`] until each order is [`Answer::Filled`]. The
    /// snapshot holds at least the changes of `needs`.
    Rows { newcomer: Origin, needs: Frontiers, orders: Vec<Order> },
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Order {
    pub transfer: Transfer,
    /// The new site has the table already, with every change up to this clock.
    pub since: Option<Clock>,
}

#[derive(Serialize, Deserialize)]
pub enum Answer {
    Description(Description),
    /// No backup of the site holds more than `changes`.
    Beaten {
        identity: u64,
        changes: Frontiers,
    },
    Reached,
    Offer(Box<Offer>),
    Rows {
        order: usize,
        batch: Batch,
    },
    Filled {
        order: usize,
    },
    Failed {
        problem: String,
        may_pass: bool,
    },
}

impl Stored for Answer {
    const NAME: &'static str = "a part of a copy";
    const VERSION: u8 = 1;
}

/// What the donor's snapshot holds besides rows.
#[derive(Serialize, Deserialize)]
pub struct Offer {
    pub description: Description,
    pub donor: Origin,
    /// The clock of the donor's last transaction in it.
    pub cut: Clock,
    /// It holds every change up to this clock, and none beyond `changes`.
    pub watermark: Clock,
    pub changes: Frontiers,
    /// Apply's records.
    pub progress: Option<Vec<u8>>,
    pub bases: Vec<(BaseId, Vec<u8>)>,
    pub parked: Vec<ParkedRow>,
    /// For each order.
    pub portions: Vec<Portion>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Portion {
    /// An estimate.
    pub rows: u64,
    /// `None` if the whole table comes.
    pub only: Option<Matching>,
}
