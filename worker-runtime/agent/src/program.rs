//! What each slot runs, and the variables that tell it its place.

use std::ffi::OsString;
use std::sync::Arc;

use roundel_membership::RankAssignment;

use crate::output::Outlet;
use crate::ports;
use crate::supervisor::Setting;

pub(crate) type Variables = Vec<(OsString, OsString)>;

#[derive(Clone)]
pub(crate) struct Program {
    /// Never empty.
    pub(crate) command: Vec<OsString>,
    /// On top of this process's own. Of two with one name, the later counts.
    pub(crate) environment: Variables,
    /// What the user calls this host, if not by its own name.
    pub(crate) hostname: Option<String>,
    /// The function that `horovod.run` sends to each process.
    pub(crate) call: Option<Arc<[u8]>>,
    pub(crate) outlet: Arc<dyn Outlet>,
}

impl Program {
    /// What the user has set.
    pub(crate) fn variable(&self, name: &str) -> Option<OsString> {
        let given = self.environment.iter().rfind(|(each, _)| each == name);
        given.map(|(_, value)| value.clone()).or_else(|| std::env::var_os(name))
    }

    pub(crate) fn set(&mut self, name: &str, value: impl Into<OsString>) {
        self.environment.push((name.into(), value.into()));
    }

    /// The variables of one process, on top of all others.
    pub(crate) fn variables_for(
        &self,
        assignment: &RankAssignment,
        setting: Setting,
    ) -> Vec<(&'static str, String)> {
        let (place, membership) = (assignment.topology(), &assignment.membership);
        let mut own = vec![
            ("HOROVOD_RANK", place.rank),
            ("HOROVOD_SIZE", place.size),
            ("HOROVOD_LOCAL_RANK", place.local_rank),
            ("HOROVOD_LOCAL_SIZE", place.local_size),
            ("HOROVOD_CROSS_RANK", place.cross_rank),
            ("HOROVOD_CROSS_SIZE", place.cross_size),
            ("PYTHONUNBUFFERED", 1),
        ];
        own.extend(membership.elastic.map(|_| ("HOROVOD_ELASTIC", 1)));
        let ranks = [
            ("RANK", place.rank),
            ("WORLD_SIZE", place.size),
            ("LOCAL_RANK", place.local_rank),
            ("LOCAL_WORLD_SIZE", place.local_size),
            ("GROUP_RANK", membership.position),
            ("NODE_RANK", membership.position),
            ("GROUP_WORLD_SIZE", membership.hosts.len()),
            ("ROLE_RANK", place.rank),
            ("ROLE_WORLD_SIZE", place.size),
        ];
        let mut defaults = vec![("MASTER_PORT", ports::spare(membership.hosts[0].ports[0]).into())];
        // Those that a pod has are its author's. Those that horovodrun has are an outer launcher's.
        if setting == Setting::Pod { &mut defaults } else { &mut own }.extend(ranks);
        // Left alone, each process would start a thread for every core.
        if place.local_size > 1 {
            let cores = std::thread::available_parallelism().map_or(1, usize::from);
            defaults.push(("OMP_NUM_THREADS", (cores / place.local_size).max(1)));
        }
        let text = |(name, number): (&'static str, usize)| (name, number.to_string());
        let defaults =
            defaults.into_iter().map(text).chain([("MASTER_ADDR", membership.hosts[0].address.to_string())]);
        let machine = || rustix::system::uname().nodename().to_string_lossy().into_owned();
        let hostname = ("HOROVOD_HOSTNAME", self.hostname.clone().unwrap_or_else(machine));
        let unset = defaults.filter(|(name, _)| self.variable(name).is_none());
        own.into_iter().map(text).chain([hostname]).chain(unset).collect()
    }
}
