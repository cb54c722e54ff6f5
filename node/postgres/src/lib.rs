mod connect;
mod fault;
mod log;
mod value;
