//! What a cluster does when nodes fail, links break and operators change it: one story a test.

#[macro_use]
#[path = "../replication/story.rs"]
#[expect(dead_code, reason = "the tests of replication use the rest")]
mod story;

mod authority;
mod checks;
mod configuration;
mod disks;
mod drill;
mod grants;
mod import;
mod limits;
mod members;
mod quorum;
mod refusals;
mod rejoin;
mod relay;
mod sites;
mod standbys;
mod takeover;
