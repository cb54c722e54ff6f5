//! `/metrics` and `/healthz`.

use std::sync::Arc;

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use metrics_exporter_prometheus::PrometheusHandle;
use tokio::net::TcpListener;

use super::{Node, measures};
use crate::failure::Failure;

pub async fn bind(address: &str) -> Result<TcpListener, Failure> {
    TcpListener::bind(address).await.map_err(|error| {
        Failure::Failed(format!("cannot listen on {address} (HTTP): {error}; change `http`"))
    })
}

pub async fn serve(listener: TcpListener, node: Arc<Node>, events: PrometheusHandle) {
    let scrape = async move || {
        let text = events.render() + &tokio::task::block_in_place(|| measures::render_state(&node));
        ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text)
    };
    let routes = Router::new().route("/metrics", get(scrape)).route("/healthz", get("ok\n"));
    if let Err(error) = axum::serve(listener, routes).await {
        tracing::error!("the HTTP server has stopped: {error}");
    }
}
