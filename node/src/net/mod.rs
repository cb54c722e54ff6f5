//! QUIC with mutual TLS 1.3. Whoever has no certificate from the cluster's CA gets no stream.

mod credentials;
mod endpoint;
mod frames;
mod peers;

pub use credentials::{Credentials, Holder, TLS_DIR};
pub use endpoint::{Endpoint, provider};
pub use frames::{FrameReceiver, FrameSender, LinkError, accept_stream, open_stream};
pub use peers::Peers;
