//! One pod template, from the workers' and the launcher's.

use serde_json::Value;

use super::environment::Declared;
use super::fields::Fields;
use super::launch::Launch;
use super::report::Report;
use super::{expansion, script};
use crate::error::{Result, refuse};

/// Fields of the launcher's container that matter only to processes in it.
const CONTAINER_OWN: &str = "image imagePullPolicy securityContext volumeMounts volumeDevices ports resizePolicy \
    readinessProbe stdin stdinOnce tty terminationMessagePath terminationMessagePolicy";
/// The same for its pod.
const POD_OWN: &str = "affinity nodeName nodeSelector tolerations topologySpreadConstraints schedulerName priority \
    priorityClassName preemptionPolicy runtimeClassName os overhead resources resourceClaims readinessGates \
    serviceAccount serviceAccountName automountServiceAccountToken imagePullSecrets securityContext volumes \
    hostNetwork hostIPC hostPID hostUsers hostAliases hostname subdomain setHostnameAsFQDN dnsPolicy dnsConfig \
    enableServiceLinks shareProcessNamespace terminationGracePeriodSeconds";

/// The launcher or the workers, with the template taken apart.
pub struct Role {
    pub replicas: Option<u32>,
    pub restart_policy: Option<String>,
    pub metadata: Fields,
    pub pod: Fields,
    pub environment: Declared,
    main: Fields,
    sidecars: Vec<Fields>,
}

impl Role {
    pub fn take(
        roles: &mut Fields,
        name: &str,
        main: Option<&str>,
        report: &mut Report,
    ) -> Result<Option<Self>> {
        let mut role = roles.child(name)?;
        if role.rest.is_empty() {
            return Ok(None);
        }
        let (replicas, mut template) = (role.take("replicas")?, role.child("template")?);
        let (mut metadata, mut pod) = (template.child("metadata")?, template.child("spec")?);
        let mut sidecars = pod.children("containers")?;
        if sidecars.is_empty() {
            refuse!("{}containers is missing", pod.path);
        }
        let mut main =
            sidecars.remove(sidecars.iter().position(|each| each.get("name").as_str() == main).unwrap_or(0));
        let environment = Declared::take(&mut main)?;
        metadata.ignore(&["creationTimestamp"]);
        // The role's policy replaces the pod's.
        let restart_policy = role.take("restartPolicy")?;
        pod.ignore(&["restartPolicy"]);
        role.finish(&[], report);
        template.finish(&[], report);
        Ok(Some(Self { replicas, restart_policy, metadata, pod, environment, main, sidecars }))
    }

    /// The launcher's `command` and `args`, as one list.
    pub fn take_command(&mut self, report: &mut Report) -> Result<Vec<String>> {
        let command = self.main.take_texts("command")?;
        if command.is_empty() {
            report.note("The launcher's args became the command, so the image's entrypoint does not run.");
        }
        Ok([command, self.main.take_texts("args")?].concat())
    }

    /// Drops what served only ssh, and checks that the ranks lose nothing with the launcher's pod.
    pub fn absorb(
        mut self,
        mut launcher: Self,
        launcher_trains: bool,
        launch: &Launch,
        report: &mut Report,
    ) -> Result<Self> {
        let (command, args) = (self.main.take_texts("command")?, self.main.take_texts("args")?);
        script::check_idling(&[command, args].concat(), report)?;
        for name in ["startupProbe", "readinessProbe", "livenessProbe"] {
            let probe = self.main.get(name);
            if probe.get("tcpSocket").is_some() || probe.to_string().contains("ssh") {
                self.main.ignore(&[name]);
                launcher.main.ignore(if launcher_trains { std::slice::from_ref(&name) } else { &[] });
                report.note(format!("Dropped the workers' {name}, since no sshd runs."));
            }
        }
        // Launchers start the ranks in their own working folder.
        self.main.put("workingDir", launcher.main.take::<String>("workingDir")?);
        self.check_files(&launcher, launch, report);

        launcher.main.ignore(if launcher_trains { &["name"] } else { &["name", "resources"] });
        let mut kept_pod = self.pod.clone();
        kept_pod.put("containers[1:]", self.sidecars.clone());
        launcher.pod.put("containers[1:]", launcher.sidecars);
        for (lost, kept, own) in
            [(&launcher.main, &self.main, CONTAINER_OWN), (&launcher.pod, &kept_pod, POD_OWN)]
        {
            for name in lost.lost_beside(kept) {
                let field = format!("{}{name}", lost.path);
                if launcher_trains {
                    report.obstacle(format!(
                        "The launcher trains too, and {field} differs from the workers'. Make them the same."
                    ));
                } else if own.split(' ').any(|each| each == name) {
                    report.note(format!("Dropped {field}."));
                } else {
                    report.obstacle(format!(
                        "{field} would be lost, since a HorovodJob has no launcher. Move it to the workers' \
                         template if it should apply to each of them, or else remove it."
                    ));
                }
            }
        }
        for name in launcher.metadata.lost_beside(&self.metadata) {
            report.note(format!("Dropped {}{name}.", launcher.metadata.path));
        }
        Ok(self)
    }

    /// The launcher's command now runs in the workers, which must have the files that it reads.
    fn check_files(&self, launcher: &Self, launch: &Launch, report: &mut Report) {
        let own: Vec<_> = self.mount_paths().collect();
        let folder = self.main.get("workingDir").as_str();
        let text = launch.command.iter().map(String::as_str).chain(folder).collect::<Vec<_>>().join(" ");
        for path in launcher.mount_paths().filter(|path| !own.contains(path)) {
            if script::mentions_path(&text, path) {
                report.obstacle(format!(
                    "The command uses {path}, which only the launcher mounts. Mount it in the workers too."
                ));
            }
        }
        if launch.sources_files && launcher.main.get("image") != self.main.get("image") {
            report.obstacle(
                "The launcher's script sources a file of its own image, and the workers have another. \
                 Give both the same image.",
            );
        }
    }

    fn mount_paths(&self) -> impl Iterator<Item = &str> {
        let mounts = self.main.get("volumeMounts").as_array().into_iter().flatten();
        mounts.filter_map(|mount| Some(mount["mountPath"].as_str()?.trim_end_matches('/')))
    }

    /// Makes the main container run what the launcher used to start.
    pub fn run(&mut self, launch: &Launch, report: &mut Report) -> Result<()> {
        self.environment.clone().put(launch, &mut self.main);
        self.main
            .put("command", launch.command.iter().map(|word| expansion::escape(word)).collect::<Value>());
        match (launch.folder.as_deref(), self.main.get("workingDir").as_str()) {
            (None, _) => {}
            (Some(folder), _) if folder.starts_with('/') => self.main.put("workingDir", folder),
            (Some(folder), Some(parent)) => {
                self.main.put("workingDir", format!("{}/{folder}", parent.trim_end_matches('/')));
            }
            (Some(folder), None) => {
                report.obstacle(format!(
                    "-wdir {folder} is relative to the image's folder. Give its whole path."
                ));
            }
        }
        if !self.main.get("image").is_string() {
            refuse!("{}image is missing", self.main.path);
        }
        self.main.rest.entry("name").or_insert("train".into());
        Ok(())
    }

    pub fn into_template(mut self) -> Fields {
        self.sidecars.insert(0, self.main);
        self.pod.put("containers", self.sidecars);
        let mut template = Fields::default();
        template.put("metadata", self.metadata);
        template.put("spec", self.pod);
        template
    }
}
