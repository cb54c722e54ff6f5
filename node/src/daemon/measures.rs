//! The metrics. Counters are raised where things happen. Gauges are read off the node at each
//! scrape, so those of a site that has moved to another node go with it.

use std::sync::atomic::Ordering;

use metrics::{describe_counter, describe_gauge, gauge};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use toklat_site::Severity;

use super::role::Role;
use super::{HeldSite, Node};
use crate::admin::api::{LinkState, RoleState};
use crate::admin::status;
use crate::verify;

const COUNTERS: &[(&str, &str)] = &[
    ("toklat_captured_changes_total", "LCRs read from the site's log"),
    ("toklat_sent_bytes_total", "Compressed trail bytes sent to a peer"),
    ("toklat_received_bytes_total", "Compressed trail bytes received"),
    ("toklat_applied_transactions_total", "Source transactions applied"),
    ("toklat_applied_changes_total", "LCRs applied"),
    ("toklat_apply_commits_total", "Database transactions that apply committed"),
    ("toklat_apply_contentions_total", "Batches rolled back because the application held locks"),
    ("toklat_copied_rows_total", "Rows that a copy has loaded into a new site"),
    ("toklat_conflicts_total", "Conflicts written to the conflict log"),
    ("toklat_merges_total", "Conflicts that delta settled with nothing lost"),
    ("toklat_refused_connections_total", "Connections refused for their certificate or version"),
    ("toklat_protocol_violations_total", "Connections closed for a corrupt or oversized frame"),
];
const GAUGES: &[(&str, &str)] = &[
    ("toklat_role_running", "1 while the site's capture or apply is running"),
    ("toklat_peer_connected", "1 while this node has a connection to the peer"),
    ("toklat_link_up", "1 while the changes of one site can reach another"),
    ("toklat_link_lag_seconds", "Age of the oldest change that has arrived and is not applied"),
    ("toklat_parked_transactions", "Transactions in the error queue"),
    ("toklat_history_keys", "Keys whose recent changes apply holds in memory"),
    ("toklat_spilled_bytes", "History that did not fit memory_budget, and is on disk"),
    ("toklat_trail_bytes", "Size of this node's copy of a site's trail"),
    ("toklat_trail_limit_bytes", "The size of all its trails at which a node stops capture"),
    ("toklat_short_of_copies", "1 while fewer than trail_copies nodes take the site's changes"),
    ("toklat_copy_progress_ratio", "The share of its donor's rows that a new site has"),
    ("toklat_findings", "Problems that `toklat check` would print for the site"),
    ("toklat_has_quorum", "1 while this node knows of a leader that has a quorum"),
    ("toklat_is_leader", "1 on the node that leads the cluster"),
    ("toklat_site_state", "1 for each site's state: live, or a step of joining or leaving"),
    ("toklat_config_version", "The version of the configuration that this node follows"),
];

pub fn install_recorder() -> PrometheusHandle {
    let handle = PrometheusBuilder::new().install_recorder().expect("a process runs one node");
    COUNTERS.iter().for_each(|&(name, help)| describe_counter!(name, help));
    handle
}

/// Blocks on the disk.
pub fn render_state(node: &Node) -> String {
    let recorder = PrometheusBuilder::new().build_recorder();
    metrics::with_local_recorder(&recorder, || {
        GAUGES.iter().chain(verify::GAUGES).for_each(|&(name, help)| describe_gauge!(name, help));
        measure_node(node);
        verify::Record::of(node).measure();
        node.sites().iter().for_each(|site| measure_site(node, site));
    });
    recorder.handle().render()
}

fn measure_node(node: &Node) {
    let (plan, control) = (node.control.plan(), node.control.status());
    gauge!("toklat_config_version").set(plan.config_version as f64);
    gauge!("toklat_has_quorum").set(u8::from(control.has_quorum));
    gauge!("toklat_is_leader").set(u8::from(control.leader.as_ref() == Some(&node.name)));
    for peer in plan.cluster.nodes.iter().map(|peer| &peer.name) {
        if *peer != node.name && plan.cluster.are_linked(&node.name, peer) {
            gauge!("toklat_peer_connected", "peer" => peer.clone())
                .set(u8::from(node.peers.connection(peer).is_ok()));
        }
    }
    gauge!("toklat_trail_limit_bytes").set(plan.cluster.trail_limit as f64);
    for held in node.trails.all() {
        gauge!("toklat_trail_bytes", "origin" => held.site.clone())
            .increment(held.trail.extent().bytes as f64);
    }
    for life in plan.lives.iter().filter(|life| life.end().is_none()) {
        gauge!("toklat_site_state", "site" => life.site.clone(), "state" => life.state.name())
            .set(1);
    }
}

fn measure_site(node: &Node, site: &HeldSite) {
    let (name, health) = (|| site.name.clone(), site.health.borrow().clone());
    for role in [Role::Capture, Role::Apply] {
        gauge!("toklat_role_running", "site" => name(), "role" => role.name())
            .set(u8::from(role.status(&health).state == RoleState::Running));
    }
    let severities = [
        (Severity::Blocker, "blocker"),
        (Severity::LeftOut, "left_out"),
        (Severity::Gap, "gap"),
        (Severity::Warning, "warning"),
    ];
    for (severity, label) in severities {
        let count = health.findings.iter().filter(|finding| finding.severity == severity).count();
        gauge!("toklat_findings", "site" => name(), "severity" => label).set(count as f64);
    }
    gauge!("toklat_short_of_copies", "site" => name())
        .set(u8::from(site.is_short_of_copies.load(Ordering::Relaxed)));
    if let Some(copy) = &health.copy {
        gauge!("toklat_copy_progress_ratio", "site" => name()).set(copy.share());
    }
    if let Some(applied) = site.applied.borrow().clone() {
        gauge!("toklat_parked_transactions", "site" => name()).set(applied.parked as f64);
        gauge!("toklat_history_keys", "site" => name()).set(applied.history_keys as f64);
        gauge!("toklat_spilled_bytes", "site" => name()).set(applied.spilled_bytes as f64);
    }
    for (link, frontier) in status::links_into(node, site) {
        let labels = [("origin", link.from.clone()), ("site", link.to)];
        let is_up = matches!(link.state, LinkState::Connected | LinkState::Relayed);
        gauge!("toklat_link_up", &labels).set(u8::from(is_up));
        let trail = node.trail_of(&link.from).zip(frontier);
        let oldest = trail.and_then(|(trail, frontier)| trail.first_change_after(frontier).ok());
        gauge!("toklat_link_lag_seconds", &labels)
            .set(oldest.map_or(f64::NAN, status::lag_seconds));
    }
}
