//! A socket to a server, encrypted or not, on which nothing else has been said yet.

use std::convert::Infallible;
use std::future::{Ready, ready};
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::BytesMut;
use postgres_protocol::message::frontend;
use rustls::pki_types::ServerName;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, ReadBuf};
use tokio::net::{TcpStream, UnixStream};
use tokio_postgres::tls::{ChannelBinding, TlsConnect, TlsStream};
use tokio_rustls::TlsConnector;
use toklat_converge::Fault;

use super::tls;
use super::url::{Host, Settings, SslMode};

/// rustls would otherwise read 4 KiB at a time.
const TLS_READ_BYTES: usize = 64 << 10;

pub(crate) trait Socket: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Socket for T {}

pub(crate) struct Transport {
    pub socket: Box<dyn Socket>,
    /// What SCRAM can bind to.
    pub binding: Option<Vec<u8>>,
}

impl Transport {
    pub(super) async fn open(
        settings: &Settings,
        host: &Host,
        asks_for_tls: bool,
    ) -> Result<Transport, Fault> {
        let (name, port) = match host {
            Host::Tcp { name, port } => (name, *port),
            Host::Unix(path) => {
                return UnixStream::connect(path).await.map(Transport::plain).map_err(unreachable);
            }
        };
        let mut socket = TcpStream::connect((name.as_str(), port)).await.map_err(unreachable)?;
        tune(&socket).map_err(unreachable)?;
        if asks_for_tls && offers_tls(&mut socket).await.map_err(unreachable)? {
            Transport::encrypt(settings, name, socket).await
        } else if settings.ssl_mode >= SslMode::Require {
            Err(Fault::Stopped(
                "the server does not offer TLS. Fix: set ssl = on there, or lower sslmode".into(),
            ))
        } else {
            Ok(Transport::plain(socket))
        }
    }

    fn plain(socket: impl Socket + 'static) -> Transport {
        Transport { socket: Box::new(socket), binding: None }
    }

    async fn encrypt(settings: &Settings, name: &str, socket: TcpStream) -> Result<Self, Fault> {
        let name = ServerName::try_from(name.to_owned())
            .map_err(|_| Fault::Stopped("TLS cannot use this host name".into()))?;
        let connector = TlsConnector::from(tls::configuration(settings)?);
        let socket = BufReader::with_capacity(TLS_READ_BYTES, socket);
        let socket = connector.connect(name, socket).await.map_err(|error| {
            if error.get_ref().is_some_and(|cause| cause.is::<rustls::Error>()) {
                Fault::Stopped(format!(
                    "TLS failed: {error}. Fix: make sslrootcert and the host in the site's URL \
                     match the server's certificate and its subject alternative names"
                ))
            } else {
                unreachable(error)
            }
        })?;
        let certificate = socket.get_ref().1.peer_certificates().and_then(<[_]>::first);
        let binding = certificate.and_then(tls::channel_binding);
        Ok(Transport { socket: Box::new(socket), binding })
    }
}

/// Has the system notice a peer that vanished within about half a minute.
fn tune(socket: &TcpStream) -> io::Result<()> {
    socket.set_nodelay(true)?;
    let options = SockRef::from(socket);
    let probes = TcpKeepalive::new().with_time(Duration::from_secs(15));
    options.set_tcp_keepalive(&probes.with_interval(Duration::from_secs(5)).with_retries(3))?;
    #[cfg(target_os = "linux")]
    options.set_tcp_user_timeout(Some(Duration::from_secs(30)))?;
    Ok(())
}

async fn offers_tls(socket: &mut TcpStream) -> io::Result<bool> {
    let mut request = BytesMut::new();
    frontend::ssl_request(&mut request);
    socket.write_all(&request).await?;
    match socket.read_u8().await? {
        b'S' => Ok(true),
        b'N' => Ok(false),
        _ => Err(io::Error::other("what listens there is not PostgreSQL, or is overloaded")),
    }
}

fn unreachable(error: io::Error) -> Fault {
    Fault::Unavailable(error.to_string())
}

/// Stands in for tokio-postgres's own TLS handshake, so that it learns the channel binding.
pub(super) struct AlreadyNegotiated;

impl TlsConnect<Transport> for AlreadyNegotiated {
    type Stream = Transport;
    type Error = Infallible;
    type Future = Ready<Result<Transport, Infallible>>;

    fn connect(self, transport: Transport) -> Self::Future {
        ready(Ok(transport))
    }
}

impl TlsStream for Transport {
    fn channel_binding(&self) -> ChannelBinding {
        self.binding.clone().map_or_else(ChannelBinding::none, ChannelBinding::tls_server_end_point)
    }
}

impl AsyncRead for Transport {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_read(context, buffer)
    }
}

impl AsyncWrite for Transport {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}
