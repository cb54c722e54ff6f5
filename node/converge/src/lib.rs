//! Why sites converge: **a row's value is its changes, from all sites, replayed in stamp order.**
//!
//! A change that arrives late rewinds its row and replays it. All sites replay the same list with
//! the same rules, so handlers need not commute.
//!
//! [`Stamper`] turns a site's log into stamped transactions, and [`Applier`] keeps a site's rows
//! equal to the replay of all that it holds. This crate has no runtime, clock or SQL: it reaches a
//! database through [`Writer`] and trails through [`Trails`], so the simulator runs it unchanged.

mod applier;
mod as_of;
mod attempt;
mod backlog;
mod batch;
mod binding;
mod claim;
mod conclusion;
mod conflict;
mod fault;
mod groups;
mod history;
mod inheritance;
mod key;
mod memory;
mod number;
mod parts;
mod plan;
mod progress;
mod rebirth;
mod rebuild;
mod replay;
mod roster;
mod run;
mod scratch;
mod stamper;
mod table_history;
#[cfg(test)]
mod tests;
mod undo;
mod writer;

pub use applier::{Applier, Step};
pub use as_of::{AsOf, Counted, Reading, Rebased, Rows};
pub use conclusion::Report;
pub use conflict::{Conflict, ConflictKind, Decision, Kept};
pub use fault::{Fault, Gap, Loss};
pub use groups::derive_groups;
pub use inheritance::{inherit, settle_in};
pub use progress::{Parked, Progress};
pub use rebirth::{Birth, Rebirth, TouchedRows};
pub use roster::Roster;
pub use scratch::{Budget, Scratch, ScratchFile};
pub use stamper::Stamper;
pub use undo::undo;
pub use writer::{
    BaseId, ColumnSchema, Commit, Guard, Mark, ParkedRow, Settled, Snapshot, TableId, TableSchema,
    Trails, Writer,
};
