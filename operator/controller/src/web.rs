//! Metrics and health probes.

use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use tokio::net::TcpListener;

use crate::cluster::Cluster;
use crate::leadership::Leader;

pub async fn serve(listener: TcpListener, cluster: Arc<Cluster>) -> std::io::Result<()> {
    let routes = Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .route("/metrics", get(metrics));
    axum::serve(listener, routes.with_state(cluster)).await
}

async fn ready(State(cluster): State<Arc<Cluster>>) -> (StatusCode, &'static str) {
    let problem = match *cluster.leader.borrow() {
        Leader::Unknown => "the Lease has not been read yet; the log says why\n",
        Leader::ThisReplica if !cluster.is_synced() => {
            "jobs, pods and Services have not been listed yet; the log says why\n"
        }
        Leader::ThisReplica | Leader::At(_) => return (StatusCode::OK, "ok\n"),
    };
    (StatusCode::SERVICE_UNAVAILABLE, problem)
}

async fn metrics(State(cluster): State<Arc<Cluster>>) -> impl IntoResponse {
    crate::scrape::render(&cluster)
        .map(|text| ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text))
        .map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))
}
