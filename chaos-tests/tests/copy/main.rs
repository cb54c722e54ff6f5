//! `copy_from` from end to end: real nodes and databases, while applications write.

mod backups;
mod bank;
mod interruptions;
mod joining;
mod refusals;
mod schemas;
