use std::path::Path;

use roundel_api::{FailureAction, HorovodJob, HorovodJobSpec};
use serde_json::{Value, json};

use crate::{assert_mentions, horovod};

const SAMPLE: &str = include_str!("../mpijob.yaml");
const LAUNCHER: &str = "/spec/mpiReplicaSpecs/Launcher/template/spec/containers/0";
const LAUNCHER_POD: &str = "/spec/mpiReplicaSpecs/Launcher/template/spec";
const WORKER: &str = "/spec/mpiReplicaSpecs/Worker/template/spec/containers/0";

fn convert(input: impl AsRef<[u8]>) -> Result<(Vec<Value>, String), String> {
    horovod(Path::new("."), &["convert"], input.as_ref())
}

/// Four workers of two slots.
fn mpi_job(command: &[&str]) -> Value {
    let template = |container| json!({"spec": {"containers": [container]}});
    let roles = json!({
        "Launcher": {"template": template(json!({"name": "a", "image": "net", "command": command}))},
        "Worker": {"replicas": 4, "template": template(json!({"name": "b", "image": "net"}))},
    });
    json!({"apiVersion": "kubeflow.org/v1", "kind": "MPIJob", "metadata": {"name": "net"},
        "spec": {"slotsPerWorker": 2, "mpiReplicaSpecs": roles}})
}

fn line(command: &str) -> Value {
    mpi_job(&command.split(' ').collect::<Vec<_>>())
}

/// The spec, its first container, and the notes.
fn converted(job: &Value) -> (Value, Value, String) {
    let (mut objects, notes) = convert(job.to_string()).unwrap();
    serde_json::from_value::<HorovodJob>(objects[0].clone()).unwrap();
    let spec = objects[0]["spec"].take();
    (spec.clone(), spec["template"]["spec"]["containers"][0].clone(), notes)
}

#[track_caller]
fn assert_refused(job: &Value, cause: &str) {
    assert_mentions(&convert(job.to_string()).unwrap_err(), cause);
}

/// The job with one more field in the map at `parent`.
fn with(mut job: Value, parent: &str, name: &str, value: Value) -> Value {
    job.pointer_mut(parent).unwrap()[name] = value;
    job
}

fn size(spec: &Value) -> Value {
    json!(["replicas", "slotsPerWorker", "minReplicas", "maxReplicas"].map(|field| &spec[field]))
}

fn from_secret(name: &str) -> Value {
    json!({"name": name, "valueFrom": {"secretKeyRef": {"name": "keys", "key": "k"}}})
}

fn variables(pairs: &[(&str, &str)]) -> Value {
    pairs.iter().map(|(name, value)| json!({"name": name, "value": value})).collect()
}

#[test]
fn the_program_moves_to_the_workers_and_each_loss_is_listed() {
    let (objects, notes) = convert(SAMPLE).unwrap();
    let trainer = json!({
        "name": "worker", "image": "trainer:3",
        "command": ["python", "/code/train.py", "--epochs=90", "--warm-up", "no"],
        "env": variables(&[("DATASET", "/data/größer"), ("NCCL_DEBUG", "INFO")]),
        "resources": {"limits": {"nvidia.com/gpu": 2}},
        "volumeMounts": [{"name": "code", "mountPath": "/code"}],
    });
    let volume = json!({"name": "code", "configMap": {"name": "resnet", "defaultMode": 0o755}});
    let job = json!({
        "apiVersion": "roundel.dev/v1", "kind": "HorovodJob",
        "metadata": {"name": "resnet", "labels": {"team": "vision"}},
        "spec": {"replicas": 4, "slotsPerWorker": 2, "backoffLimit": 3, "podTtlSecondsAfterFinished": 600,
            "template": {"spec": {"containers": [trainer], "volumes": [volume]}}},
    });
    assert_eq!(objects, [job]);
    let expected = "\
MPIJob resnet:
  - Dropped from mpirun: --allow-run-as-root, -bind-to none, -mca pml ob1
  - Dropped the launcher's variable CUDA_VISIBLE_DEVICES, which it did not pass to the ranks.
  - Dropped the workers' own command: /usr/sbin/sshd -De
  - Dropped the workers' readinessProbe, since no sshd runs.
  - ttlSecondsAfterFinished became podTtlSecondsAfterFinished, which deletes the pods and keeps the job.
";
    assert_eq!(notes, expected);
}

#[test]
fn files_from_windows_read_like_clean_ones() {
    let windows = format!("\u{feff}\n---\n{SAMPLE}\n\n---\n").replace('\n', "\r\n");
    let utf16: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(convert(windows), convert(SAMPLE));
    assert_eq!(convert(utf16), convert(SAMPLE));
}

#[test]
fn lists_are_opened_and_other_objects_pass_through() {
    let map = json!({"apiVersion": "v1", "kind": "ConfigMap", "data": {"a": "x\r\n y\n\n", "b": "010"}});
    let mut stored = line("mpirun python");
    (stored["status"], stored["metadata"]) = (json!({"x": 1}), json!({"name": "3d.net", "uid": "1"}));
    let list = json!({"kind": "List", "items": [stored]});
    let (objects, notes) = convert(format!("{map}\n---\n{list}\n---\n{SAMPLE}")).unwrap();
    assert_eq!((&objects[0], objects.len()), (&map, 3));
    assert_eq!(
        (&objects[1]["metadata"], &objects[1]["status"]),
        (&json!({"name": "job-3d-net"}), &Value::Null)
    );
    assert_mentions(&notes, "Changed metadata.name to job-3d-net.");
}

#[test]
fn counts_of_processes_become_workers_and_slots() {
    for (command, expected) in [
        ("mpirun -np 8 x", json!([4, 2, null, null])),
        ("mpirun -n 4 x", json!([2, 2, null, null])),
        ("mpirun --np 16 --oversubscribe x", json!([4, 4, null, null])),
        ("/opt/bin/mpiexec.hydra -ppn 1 x", json!([4, 1, null, null])),
        ("mpirun --map-by ppr:3:node x", json!([4, 3, null, null])),
        ("mpirun -np 1 x", json!([1, 1, null, null])),
        ("mpirun -np 4 -map-by node x", json!([4, 1, null, null])),
        ("mpirun -H a:3,b:3 x", json!([2, 3, null, null])),
        ("mpirun -hostfile /etc/mpi/hostfile x", json!([4, 2, null, null])),
        ("mpirun -np 8 -map-by ppr:1:socket x", json!([4, 2, null, null])),
        ("horovodrun -np 8 --min-np 3 --max-np=13 --host-discovery-script /d.sh x", json!([4, 2, 2, 6])),
        ("horovodrun -np 4 --host-discovery-script /d.sh x", json!([4, 2, 2, null])),
    ] {
        let (spec, trainer, _) = converted(&line(command));
        assert_eq!((size(&spec), &trainer["command"]), (expected, &json!(["x"])), "{command}");
    }
}

#[test]
fn flags_take_their_values_from_the_launchers_variables() {
    let elastic = "horovodrun --min-np $(LOW) --max-np=$(HIGH) x";
    let env = variables(&[("LOW", "9"), ("LOW", "4"), ("ONE", "1"), ("HIGH", "$(ONE)2")]);
    for job in [line(elastic), mpi_job(&["sh", "-c", elastic]), mpi_job(&["sh", "-c", "$(LINE)"])] {
        let mut job = with(job, LAUNCHER, "env", env.clone());
        let whole = json!({"name": "LINE", "value": elastic});
        job.pointer_mut(LAUNCHER).unwrap()["env"].as_array_mut().unwrap().push(whole);
        let (spec, trainer, _) = converted(&job);
        assert_eq!((size(&spec), &trainer["command"]), (json!([4, 2, 2, 6]), &json!(["x"])));
    }
}

#[test]
fn nothing_is_expanded_twice_or_by_the_workers_variables() {
    let job = line("mpirun -x EARLY -x NEW=$$(A) x $(A) $$(A) $(EARLY) $(THEIRS) $$$$ $A");
    let job = with(job, LAUNCHER, "env", variables(&[("EARLY", "$(A)"), ("A", "1")]));
    let own = [("THEIRS", "2"), ("EARLY", "3"), ("COPY", "$(EARLY)"), ("NEW", "4")];
    let trainer = converted(&with(job, WORKER, "env", variables(&own))).1;
    assert_eq!(trainer["command"], json!(["x", "1", "$$(A)", "$$(A)", "$$(THEIRS)", "$$$", "$A"]));
    assert_eq!(trainer["env"], variables(&[own[0], own[1], own[2], ("EARLY", "$$(A)"), ("NEW", "$$(A)")]));
}

#[test]
fn a_value_that_only_a_pod_gets_stays_a_reference() {
    let url = json!({"name": "URL", "value": "s3://$(KEY)@b"});
    let env = json!([from_secret("KEY"), from_secret("UNUSED"), url]);
    let trainer = converted(&with(line("mpirun x $(URL) $(DB_SERVICE_HOST)"), LAUNCHER, "env", env)).1;
    assert_eq!(trainer["command"], json!(["x", "$(URL)", "$(DB_SERVICE_HOST)"]));
    assert_eq!(trainer["env"], json!([from_secret("KEY"), url]));
}

#[test]
fn env_from_reaches_the_ranks_as_far_as_it_did() {
    let sources = json!([{"prefix": "MY_", "configMapRef": {"name": "settings"}}]);
    let trainer = |command| converted(&with(line(command), LAUNCHER, "envFrom", sources.clone())).1;
    let key = |key: &str| {
        let from = json!({"configMapKeyRef": {"name": "settings", "key": key, "optional": true}});
        json!({"name": format!("MY_{key}"), "valueFrom": from})
    };
    let some = trainer("mpirun -x PATH -x MY_A x $(MY_B)");
    assert_eq!((&some["env"], &some["envFrom"]), (&json!([key("A"), key("B")]), &Value::Null));
    let all = trainer("horovodrun x $(MY_B)");
    assert_eq!((&all["env"], &all["envFrom"]), (&Value::Null, &sources));
    assert_eq!([&some["command"][1], &all["command"][1]], ["$(MY_B)"; 2]);
}

#[test]
fn a_value_that_decides_the_jobs_form_must_be_known() {
    let secret = |job| with(job, LAUNCHER, "env", json!([from_secret("LOW")]));
    let source = |job| with(job, LAUNCHER, "envFrom", json!([{"secretRef": {"name": "keys"}}]));
    let plain = |job| with(job, LAUNCHER, "env", variables(&[("LOW", "2")]));
    let elastic = "horovodrun --min-np $(LOW) x";
    for (job, cause) in [
        (secret(line(elastic)), "--min-np $(LOW) depends on LOW, whose value only a running pod gets"),
        (source(line(elastic)), "--min-np $(LOW) depends on LOW"),
        (secret(mpi_job(&["sh", "-c", "mpirun -np '$(LOW)' x"])), "depends on LOW"),
        (secret(line("mpirun -wdir /a/$(LOW) x")), "depends on LOW"),
        (secret(line("mpirun $(LOW) x")), "$(LOW) may hold flags of mpirun"),
        (secret(line("mpirun -x LOW=1 x $(LOW)")), "another value"),
        (secret(mpi_job(&["sh", "-c", "$(LOW)"])), "If LOW or a file"),
        (line(elastic), "--min-np $(LOW) needs a whole number"),
        (
            plain(mpi_job(&["sh", "-c", "horovodrun --min-np $LOW x"])),
            "--min-np $LOW depends on what a shell",
        ),
        (mpi_job(&["sh", "-c", "mpirun -np $(nproc --all) x"]), "-np $(nproc --all) depends on what a shell"),
        (mpi_job(&["sh", "-c", "mpirun $FLAGS x"]), "$FLAGS may hold flags"),
    ] {
        assert_refused(&job, cause);
    }
}

#[test]
fn v1alpha2_converts_as_v1_does() {
    let job = with(line("mpirun x"), LAUNCHER, "env", variables(&[("A", "1")]));
    let old = with(job.clone(), "", "apiVersion", json!("kubeflow.org/v1alpha2"));
    assert_eq!(converted(&with(old.clone(), "/spec", "mpiDistribution", json!("open_mpi"))), converted(&job));
    let intel = with(old, "/spec", "mpiDistribution", json!("intel_mpi"));
    assert_eq!(converted(&intel).1["env"], variables(&[("A", "1")]));
}

#[test]
fn the_usual_launch_lines_convert_in_every_version() {
    let fixed = "mpirun -np 8 --allow-run-as-root -bind-to none -map-by slot -x LD_LIBRARY_PATH -x PATH \
                 -mca pml ob1 -mca btl ^openib python a.py";
    let elastic = "horovodrun -np 8 --min-np 2 --max-np 12 --host-discovery-script /etc/mpi/discover_hosts.sh python a.py";
    for version in ["v1alpha2", "v1", "v2beta1"] {
        for (command, expected) in [(fixed, json!([4, 2, null, null])), (elastic, json!([4, 2, 1, 6]))] {
            let job = with(line(command), "", "apiVersion", json!(format!("kubeflow.org/{version}")));
            let job = with(job, LAUNCHER, "resources", json!({"limits": {"cpu": 1}}));
            let (spec, trainer, _) = converted(&with(job, "/spec", "cleanPodPolicy", json!("Running")));
            assert_eq!(size(&spec), expected);
            assert_eq!(trainer, json!({"name": "b", "image": "net", "command": ["python", "a.py"]}));
        }
    }
}

#[test]
fn no_job_is_printed_that_the_crd_refuses() {
    let workers = |count| with(line("mpirun x"), "/spec/mpiReplicaSpecs/Worker", "replicas", json!(count));
    let policy = |policy| with(line("mpirun x"), "/spec", "runPolicy", policy);
    assert_eq!(converted(&workers(4096)).0["replicas"], 4096);
    for (job, cause) in [
        (workers(5000), "spec.replicas must be at most 4096, not 5000."),
        (line("horovodrun --min-np 2 --max-np 10000 x"), "spec.maxReplicas must be at most 4096"),
        (line("mpirun -np 2000 x"), "spec.slotsPerWorker must be at most 256"),
        (policy(json!({"activeDeadlineSeconds": 0})), "activeDeadlineSeconds must be at least 1"),
        (policy(json!({"backoffLimit": u32::MAX})), "backoffLimit must be at most 2147483647"),
        (policy(json!({"schedulingPolicy": {"queue": "q".repeat(64)}})), "queue must be at most 63"),
        (with(line("mpirun x"), WORKER, "image", json!("")), "image must be at least 1"),
    ] {
        assert_refused(&job, cause);
    }
}

#[test]
fn the_launchers_restart_policy_decides_what_is_retried() {
    let spec = |command, policy| {
        converted(&with(line(command), "/spec/mpiReplicaSpecs/Launcher", "restartPolicy", json!(policy))).0
    };
    assert_eq!(spec("mpirun x", "Never")["backoffLimit"], 0);
    assert_eq!(spec("mpirun x", "OnFailure")["backoffLimit"], Value::Null);
    assert_eq!(spec("horovodrun --min-np 2 x", "Never")["backoffLimit"], Value::Null);
    let typed: HorovodJobSpec = serde_json::from_value(spec("mpirun x", "ExitCode")).unwrap();
    assert_eq!([127, 128].map(|code| typed.action_on(code)), [FailureAction::FailJob, FailureAction::Count]);
}

#[test]
fn the_ranks_get_the_variables_that_they_had() {
    let environment = |command| {
        let mut job = line(command);
        job.pointer_mut(LAUNCHER).unwrap()["env"] =
            variables(&[("ROOT", "/r"), ("OUT", "$(ROOT)/o"), ("O", "1")]);
        converted(&job).1["env"].take()
    };
    assert_eq!(environment("mpirun -x O* x"), variables(&[("OUT", "/r/o"), ("O", "1")]));
    assert_eq!(
        environment("env A=1 mpirun -genv B 2 -genv C=3=4 x"),
        variables(&[("A", "1"), ("B", "2"), ("C", "3=4")])
    );
    let all = [("ROOT", "/r"), ("OUT", "/r/o"), ("O", "1"), ("HOROVOD_FUSION_THRESHOLD", "2097152")];
    assert_eq!(environment("horovodrun --no-autotune --fusion-threshold-mb 2 x"), variables(&all));
    let all = [all[0], all[1], all[2], ("HOROVOD_STALL_CHECK_TIME_SECONDS", "9")];
    assert_eq!(environment("horovodrun --stall-check-warning-time-seconds 9 x"), variables(&all));
    let all = [all[0], all[1], all[2], ("NCCL_IB_DISABLE", "0"), ("HOROVOD_STALL_CHECK_DISABLE", "1")];
    assert_eq!(environment("horovodrun --no-tcp --no-stall-check x"), variables(&all));
    assert_eq!(environment("mpiexec.hydra x"), variables(&all[..3]));
    let without_gpus =
        with(line("horovodrun x"), LAUNCHER, "env", variables(&[("CUDA_VISIBLE_DEVICES", "")]));
    assert_eq!(converted(&without_gpus).1["env"], Value::Null);
}

#[test]
fn a_shell_that_only_launches_is_removed() {
    let script =
        "# it's a comment\nA=1 exec mpirun -np 8 \\\n  -x B='two words' python 'my train.py' \"a;b\"\n";
    let (_, trainer, notes) = converted(&mpi_job(&["/bin/bash", "-ec", script]));
    assert_eq!(trainer["command"], json!(["python", "my train.py", "a;b"]));
    assert_eq!((&trainer["env"], &*notes), (&variables(&[("A", "1"), ("B", "two words")]), ""));
}

#[test]
fn a_shell_with_more_to_do_loses_only_the_launcher() {
    for (before, after) in [
        ("cd /x && mpirun -np 8 python a.py 2>&1", "cd /x && python a.py 2>&1"),
        ("mpirun -H $HOSTS -np 8 python a.py \"$LR\" *.csv", "python a.py \"$LR\" *.csv"),
        ("exec mpirun -q -x PATH=\"$PATH:/é\" python", "exec env PATH=\"$PATH:/é\" python"),
        ("horovodrun --timeline-filename=$OUT/t x", "env HOROVOD_TIMELINE=$OUT/t x"),
        ("export A=1; mpirun -x A=2 x $A", "export A=1; env A='2' x $A"),
        ("echo $(date) >&2\n. env.sh\nhorovodrun x $(pwd)", "echo $$(date) >&2\n. env.sh\nx $$(pwd)"),
    ] {
        assert_eq!(converted(&mpi_job(&["bash", "-c", before])).1["command"], json!(["bash", "-c", after]));
    }
    let job = with(
        mpi_job(&["sh", "-c", "mpirun x ${LR}"]),
        LAUNCHER,
        "env",
        variables(&[("LR", "1"), ("L", "2")]),
    );
    assert_eq!(converted(&job).1["env"], variables(&[("LR", "1")]));
}

#[test]
fn workers_that_only_wait_for_the_launcher_convert() {
    for script in
        ["mkdir -p /run/sshd && /usr/sbin/sshd -D", "service ssh start; while true; do sleep 9; done"]
    {
        let job = with(line("mpirun x"), WORKER, "command", json!(["bash", "-c", script]));
        assert_eq!(converted(&job).1["command"], json!(["x"]));
    }
}

#[test]
fn a_change_in_how_the_job_runs_is_refused() {
    let script = |script| mpi_job(&["bash", "-c", script]);
    let plain = |parent, name, value| with(line("mpirun x /in/a"), parent, name, value);
    let training = |job| with(job, "/spec", "runLauncherAsWorker", json!(true));
    let own_name = json!([{"name": "POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}]);
    for (job, cause) in [
        (line("mpirun -np 7 x"), "starts 7 processes on 8 slots"),
        (line("mpirun -H a:1,b:2 x"), "equally many slots"),
        (line("horovodrun -np 2 -H localhost:2 x"), "All ranks run on localhost"),
        (line("mpirun -hostfile /mine x"), "-hostfile /mine decides how many processes start"),
        (line("mpirun --novel=3 x"), "--novel is unknown"),
        (line("mpirun --timeout 60 x"), "activeDeadlineSeconds"),
        (line("mpirun -mca mca_base_env_list A=1 x"), "Write its settings as flags"),
        (line("mpirun -wdir sub x"), "Give its whole path"),
        (line("horovodrun --config-file c.yaml x"), "--config-file c.yaml has no counterpart"),
        (line("horovodrun --mpi-args=--output-filename=/o x"), "kubectl horovod logs"),
        (line("horovodrun --min-np 9 x"), "needs 9 processes"),
        (line("horovodrun --min-np 4 --max-np 2 x"), "below the minimum"),
        (line("horovodrun --min-np 2 --max-np 5 x"), "only in part"),
        (line("pipenv run mpirun x"), "`pipenv run` starts the launcher"),
        (script("python prepare.py && mpirun x"), "runs `python prepare.py` once"),
        (script("mpirun x 2>&1 | tee log"), "runs `tee log` once"),
        (script("mpirun x &> log"), "writes to log"),
        (script("cat /etc/mpi/hostfile; mpirun x"), "workers have no /etc/mpi"),
        (script("RUN=$(date +%s); mpirun x $RUN"), "RUN=$(date +%s) out once"),
        (script("mpirun -x SEED=$RANDOM x"), "SEED=$RANDOM out once"),
        (line("mpirun sh -c x=$OMPI_COMM_WORLD_RANK"), "reads OMPI_COMM_WORLD_RANK, which only mpirun sets"),
        (script("cd /a; mpirun -wdir /b x"), "so does -wdir /b"),
        (with(script(". env.sh; mpirun x"), LAUNCHER, "image", json!("other")), "the same image"),
        (with(line("mpirun x $(POD)"), LAUNCHER, "env", own_name), "POD describes its own pod"),
        (plain(WORKER, "command", json!(["sh", "-c", "pip install a; sshd -D"])), "run `pip install a`"),
        (plain(LAUNCHER, "volumeMounts", json!([{"mountPath": "/in"}])), "only the launcher mounts"),
        (plain(LAUNCHER, "lifecycle", json!({"preStop": {}})), "containers[0].lifecycle would be lost"),
        (plain(LAUNCHER_POD, "initContainers", json!([{"name": "a"}])), "initContainers would be lost"),
        (plain("/spec/mpiReplicaSpecs/Launcher", "replicas", json!(2)), "has 2 replicas"),
        (plain("/spec/mpiReplicaSpecs", "worker", json!({"replicas": 2})), "worker has no counterpart"),
        (plain("/spec", "slotsPerworker", json!(8)), "spec.slotsPerworker has no counterpart"),
        (plain(WORKER, "envFrom", json!([{"secretref": {}}])), "unknown field secretref"),
        (training(plain(LAUNCHER, "image", json!("other"))), "image differs from the workers'"),
        (training(plain(LAUNCHER, "env", variables(&[("A", "1")]))), "only it has the variable A"),
        (json!({"kind": "List", "items": [line("mpirun x"), line("mpirun y")]}), "is named net too"),
    ] {
        assert_refused(&job, cause);
    }
}

#[test]
fn all_obstacles_are_listed_at_once() {
    let expected = "\
error: MPIJob net cannot be converted:
  - horovodrun's --reset-limit 3 has no counterpart in a HorovodJob. Remove it, and set runPolicy.backoffLimit.
  - horovodrun's --config-file c has no counterpart in a HorovodJob. Write its settings as flags.
";
    assert_eq!(
        convert(line("horovodrun --reset-limit 3 --config-file c x").to_string()).unwrap_err(),
        expected
    );
}

#[test]
fn a_launcher_that_trains_counts_as_a_worker() {
    let mut job = line("mpirun -wdir /w x");
    job["spec"]["runLauncherAsWorker"] = json!(true);
    assert_eq!(converted(&job).0["replicas"], 5);
    job["spec"]["mpiReplicaSpecs"]["Worker"].take();
    let (spec, trainer, _) = converted(&job);
    assert_eq!(spec["replicas"], 1);
    assert_eq!(trainer, json!({"name": "a", "image": "net", "command": ["x"], "workingDir": "/w"}));
}

#[test]
fn queues_keep_their_scheduler() {
    let mut job = line("mpirun x");
    job["spec"]["runPolicy"]["schedulingPolicy"] =
        json!({"queue": "gpus", "priorityClass": "high", "minAvailable": 5});
    let (spec, _, notes) = converted(&job);
    assert_eq!(spec["scheduling"], json!({"scheduler": "Volcano", "queue": "gpus"}));
    assert_eq!(spec["template"]["spec"]["priorityClassName"], "high");
    assert_mentions(&notes, "Dropped spec.runPolicy.schedulingPolicy.minAvailable.");

    job["metadata"]["labels"] = json!({"kueue.x-k8s.io/queue-name": "team"});
    assert_refused(&job, "The queue gpus is a second scheduler's");
    job["spec"]["runPolicy"].take();
    let (objects, _) = convert(job.to_string()).unwrap();
    assert_eq!(objects[0]["spec"]["scheduling"], json!({"scheduler": "Kueue", "queue": "team"}));
    assert_eq!(objects[0]["metadata"], json!({"name": "net"}));
    let typed: HorovodJob = serde_json::from_value(objects[0].clone()).unwrap();
    assert_eq!(json!(typed)["spec"]["scheduling"]["queue"], "team");
}

#[test]
fn a_known_scheduler_name_selects_its_scheduler_and_stays() {
    for (name, scheduler) in [
        ("volcano", json!("Volcano")),
        ("scheduler-plugins-scheduler", json!("Coscheduling")),
        ("kai-scheduler", Value::Null),
    ] {
        let mut job = line("mpirun x");
        job["spec"]["mpiReplicaSpecs"]["Worker"]["template"]["spec"]["schedulerName"] = json!(name);
        let (spec, _, notes) = converted(&job);
        assert_eq!(spec["scheduling"]["scheduler"], scheduler);
        assert_eq!(spec["template"]["spec"]["schedulerName"], name);
        assert_eq!(notes.contains("no pod group"), scheduler.is_null());
    }
}

#[test]
fn what_concerned_only_the_launchers_pod_is_listed() {
    let job = with(line("mpirun x"), LAUNCHER, "image", json!("other"));
    let notes = converted(&with(job, LAUNCHER_POD, "nodeSelector", json!({"pool": "cpu"}))).2;
    assert_mentions(&notes, "Launcher.template.spec.containers[0].image");
    assert_mentions(&notes, "Launcher.template.spec.nodeSelector");
}

#[test]
fn input_that_grows_without_bound_is_refused() {
    let aliases = |levels| -> String {
        let level = |n: u32| format!("a{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(9));
        format!("---\na0: &a0 x\n{}", (1..=levels).map(level).collect::<String>())
    };
    let long_text = format!("a: &a {}\nb: [{}]", "x".repeat(1 << 20), "*a,".repeat(9));
    for input in
        [aliases(30), aliases(5).repeat(99), long_text, "- ".repeat(999), "[".repeat(99) + &"]".repeat(99)]
    {
        assert_mentions(&convert(input).unwrap_err(), "over a limit");
    }
    let doubling = variables(&[[("A", "x")].as_slice(), &[("A", "$(A)$(A)"); 60]].concat());
    assert_refused(&with(line("mpirun x"), LAUNCHER, "env", doubling), "limit of 8 MiB");
    let sources = json!(vec![json!({"secretRef": {"name": "keys"}}); 600]);
    assert_refused(&with(line("mpirun x $(A) $(B)"), LAUNCHER, "envFrom", sources), "1024 look-ups");
    let endless = horovod(Path::new("."), &["convert", "/dev/zero"], b"");
    assert_mentions(&endless.unwrap_err(), "/dev/zero is over the limit of 2 MiB");
}

#[test]
fn what_cannot_be_converted_is_refused_with_its_cause() {
    for (input, cause) in [
        (line("python train.py").to_string(), "MPIJob net: the launcher's command runs no mpirun"),
        (line("mpirun --novel 3 x").to_string(), "--novel is unknown"),
        (line("mpirun -mca pml").to_string(), "-mca lacks a value"),
        (line("mpirun -np 2").to_string(), "no program"),
        (line("mpirun -np 1 a : -np 1 b").to_string(), "several programs"),
        (mpi_job(&["sh", "-c", "mpirun a; mpirun b"]).to_string(), "more than once"),
        (mpi_job(&["sh", "-c", "mpirun 'a"]).to_string(), "open quote"),
        (SAMPLE.replace("replicas: 4", "replicas: four"), "spec.mpiReplicaSpecs.Worker.replicas"),
        (SAMPLE.replace("\"no\"", "no"), "Put it in quotes"),
        (SAMPLE.replace("slotsPerWorker: 2", "slotsPerWorker: 0"), "not 0"),
        (SAMPLE.replace("v2beta1", "v1alpha1"), "apiVersion"),
        (SAMPLE.replace("Launcher:", "Master:"), "no Launcher"),
        ("a: [".into(), "not valid YAML"),
        ("".into(), "no object of kind MPIJob"),
        (SAMPLE.replace("kind: MPIJob", "kind: MpiJob"), "no object of kind MPIJob, only MpiJob"),
        ("#".repeat(3 << 20), "limit of 2 MiB"),
    ] {
        assert_mentions(&convert(input).unwrap_err(), cause);
    }
}
