//! The `toklat` binary: the roles wired to I/O, and the commands that operate them.

mod admin;
mod apply;
mod capture;
pub mod cli;
mod copy;
mod daemon;
mod failure;
mod net;
mod propagation;
mod rejoin;
mod sites;
mod verify;
