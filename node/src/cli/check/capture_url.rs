//! Keeps a change of `capture_url` from leaving a site's slot behind on its standby.

use toklat_cluster_config::{Cluster, ConfigFile, Site};
use toklat_site::{Finding, Severity};

use crate::admin::api::{Request, RoleState, Status};
use crate::admin::client::Client;
use crate::failure::Failure;
use crate::sites;

/// A site that cannot be tried from this host passes. It would only stop, and lose nothing.
pub async fn refuse_losing_a_slot(
    client: &mut Client,
    old: &Cluster,
    file: &ConfigFile,
) -> Result<(), Failure> {
    let leaves_its_standby = |site: &&Site| {
        old.site(&site.name)
            .is_some_and(|old| old.capture_url.is_some() && old.capture_url != site.capture_url)
    };
    for site in file.cluster.sites.iter().filter(leaves_its_standby) {
        let status: Status = client.call(&Request::Status).await?;
        let mut captures = status.sites.iter().filter(|it| it.name == site.name);
        let survey =
            async { sites::open(&file.cluster.name, site, &file.dir)?.survey(&|_| false).await };
        let is_gap = |finding: &Finding| finding.severity == Severity::Gap && finding.is_problem();
        if captures.any(|it| it.capture.state == RoleState::Running)
            && survey.await.is_ok_and(|survey| survey.findings.iter().any(is_gap))
        {
            let name = &site.name;
            return Err(Failure::Failed(format!(
                "the slot of site {name} cannot leave its standby without a gap, so nothing was \
                 changed\nTo accept one, run `toklat pause capture {name}`, apply, resume it, and \
                 run `toklat rejoin {name}`"
            )));
        }
    }
    Ok(())
}
