//! The stored state: jobs of earlier releases are migrated whole, and the largest job fits into etcd.

use std::net::Ipv6Addr;

use roundel_api::{InternalState, MAX_RANKS, MAX_REPLICAS, WorkerPod};
use roundel_membership::machine::Member;

use super::*;
use crate::UnreadableState;
use crate::policies::node_records;

const STORED: &str = "../api/tests/stored";
/// What the first release puts on the pods of `v1-running-elastic.json`.
const RELEASED_TEMPLATE_HASH: &str = "ccbe22912d8136aa";
/// The key that it derives for that job's membership from the secret "secret".
const RELEASED_KEY: &str = "a782e04a607ec54859756d039675f5829154dc6a0a3ba61ee240a1267df6e1d6";

fn read(name: &str) -> Value {
    serde_json::from_str(&std::fs::read_to_string(format!("{STORED}/{name}")).unwrap()).unwrap()
}

/// The world of a stored job, just after its last update of progress, with no pods yet.
fn open(name: &str) -> World {
    let mut world = World { job: serde_json::from_value(read(name)).unwrap(), ..World::new(0, 0) };
    world.observed.now = clock::from_kubernetes("2026-12-25T12:06:41Z".parse().unwrap());
    world.observed.listening_since = world.observed.now;
    world.observed.has_service = true;
    world
}

/// Every value in `value`, by its path.
fn leaves(value: &Value, path: String) -> Vec<(String, &Value)> {
    match value {
        Value::Object(fields) => {
            fields.iter().flat_map(|(key, field)| leaves(field, format!("{path}/{key}"))).collect()
        }
        Value::Array(items) => (0..)
            .zip(items)
            .flat_map(|(index, item): (u32, _)| leaves(item, format!("{path}/{index}")))
            .collect(),
        leaf => vec![(path, leaf)],
    }
}

/// The public fields of `old` that `new` lacks or has another value in.
fn public_differences(old: &Value, new: &HorovodJobStatus) -> Vec<String> {
    let private = [
        "/rendezvous",
        "/podGeneration",
        "/observed",
        "/blueprint",
        "/resumedAttempt",
        "/gang/time",
        "/gang/priority",
        "/gang/release",
        "/progress/epoch",
        "/progress/ranks",
        "/faultTime",
        "/leavingPod",
        "/trainingSeconds",
    ];
    let new = json!(new);
    let is_public =
        |path: &str| path == "/observedGeneration" || !private.iter().any(|part| path.contains(part));
    let differing = leaves(old, String::new())
        .into_iter()
        .filter(|(path, value)| is_public(path) && new.pointer(path) != Some(value));
    differing.map(|(path, _)| path).collect()
}

fn first_release_files() -> Vec<String> {
    let names =
        std::fs::read_dir(STORED).unwrap().map(|file| file.unwrap().file_name().into_string().unwrap());
    names.filter(|name| read(name)["status"]["internal"].is_null()).collect()
}

#[test]
fn every_public_field_of_a_stored_job_survives_and_the_old_working_state_goes() {
    for name in first_release_files() {
        let mut world = open(&name);
        let state = world.state();
        let status = render(&world.job, &state);
        // The first pass works these out afresh.
        let is_derived = |path: &String| {
            ["/message", "/reason", "/workers", "/replicas", "/readyReplicas"]
                .iter()
                .any(|end| path.ends_with(end))
                && !path.starts_with("/incidents")
        };
        let mut lost = public_differences(&read(&name)["status"], &status);
        lost.retain(|path| !is_derived(path));
        assert_eq!(lost, [""; 0], "{name}");
        assert_eq!(state.change_from(&state, &world.job), Change::Decisions);

        let written = json!(status);
        assert!(
            written["rendezvous"].is_null()
                && written["podGeneration"].is_null()
                && written["progress"]["epoch"].is_null()
        );
        world.job.status = serde_json::from_value(written).unwrap();
        assert_eq!(world.state(), state, "{name}");
    }
}

/// Shows that the migration reads each field, by changing one at a time.
#[test]
fn every_field_of_the_old_working_state_reaches_the_new() {
    let derived =
        ["/message", "/workers", "/replicas", "/readyReplicas", "/selector", "/restarts", "/conditions"];
    let mut unread = std::collections::BTreeMap::new();
    for name in first_release_files() {
        let stored = read(&name);
        let state = open(&name).state();
        for (path, value) in leaves(&stored["status"], String::new()) {
            let mut changed = stored.clone();
            *changed["status"].pointer_mut(&path).unwrap() = match value {
                Value::Bool(flag) => json!(!flag),
                Value::Number(number) => json!(number.as_f64().unwrap() as i64 + 1),
                text if text.as_str().unwrap().starts_with("20") => {
                    json!(text.as_str().unwrap().replacen("20", "21", 1))
                }
                _ => json!("other"),
            };
            let job = serde_json::from_value::<HorovodJob>(changed);
            let is_same = job.is_ok_and(|job| State::load(&job).is_ok_and(|other| other == state));
            // A field may mean nothing in one file, such as the time of a stage that has none.
            *unread.entry(path).or_insert(true) &= is_same;
        }
    }
    unread.retain(|path, is_unread| *is_unread && !derived.iter().any(|start| path.starts_with(start)));
    assert_eq!(unread.into_keys().collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn a_running_elastic_job_keeps_its_pods_revision_membership_key_and_members() {
    let name = "v1-running-elastic.json";
    let mut world = open(name);
    let old = read(name)["status"].take();
    let members = old["rendezvous"]["members"].as_array().unwrap();
    for member in members {
        let annotations =
            json!({"roundel.dev/blueprint": RELEASED_TEMPLATE_HASH, "roundel.dev/trainer": "train"});
        let pod = json!({
            "metadata": {"name": member["pod"], "annotations": annotations},
            "spec": {"containers": [], "nodeName": member["node"]},
            "status": {"phase": "Running", "containerStatuses": [running("train")]},
        });
        world
            .observed
            .pods
            .insert(member["pod"].as_str().unwrap().into(), serde_json::from_value(pod).unwrap());
    }
    let hosts: Vec<_> = members
        .iter()
        .map(|member| json!({"address": member["address"], "ports": member["ports"]}))
        .collect();

    // The first pass comes before any agent has reconnected, and the second after all have.
    for change in [Change::Decisions, Change::None] {
        let Plan { state, status, actions, .. } = world.plan();
        assert_eq!(world.plan().change, change);
        assert!(
            actions.create.is_empty()
                && actions.delete.is_empty()
                && actions.terminate.is_empty()
                && actions.events.is_empty()
        );
        assert_eq!(public_differences(&old, &status), [""; 0]);
        let key = MembershipKey::derive(
            b"secret",
            world.job.metadata.uid.as_ref().unwrap(),
            state.membership.membership_id(),
        );
        for (position, member) in members.iter().enumerate() {
            let worker = WorkerId(member["pod"].as_str().unwrap().into());
            let directive = json!(state.membership.directive(&worker, &key));
            let (run, sent) = (&directive["order"]["Run"], &directive["order"]["Run"]["roster"]);
            assert_eq!(
                json!([directive["revision"], run["attempt"], run["life"]]),
                json!([6, 1, member["life"]])
            );
            assert_eq!(
                json!([sent["epoch"], sent["key"], sent["hosts"], sent["position"]]),
                json!([3, RELEASED_KEY, hosts, position])
            );
            assert_eq!(sent["elastic"], json!({"role": "Member", "sound_since": 2, "desired_workers": 2}));

            let process = |slot| json!({"rank": 2 * position + slot, "progress": {"epoch": 3, "activity": "Training", "synced": true}});
            let report = json!({"host": hosts[position], "attempt": 1, "life": member["life"].as_u64().unwrap_or(0), "leaving": false,
                "processes": [process(0), process(1)]});
            let report = serde_json::from_value(report).unwrap();
            world.observed.last_report.insert(worker, LastReport { report, connected: true });
        }
        world.job.status = Some(status);
    }
}

#[test]
fn a_finished_job_stays_exactly_as_it_ended() {
    for name in ["v1-complete.json", "v1-failed.json"] {
        let mut world = open(name);
        world.job.spec.active_deadline_seconds = Some(1);
        world.settle();
        assert_eq!(public_differences(&read(name)["status"], world.status()), [""; 0], "{name}");
        assert!(world.created.is_empty() && world.events.is_empty());
    }
}

#[test]
fn a_job_with_version_1_of_the_internal_state_opens_whole() {
    let world = open("v1-internal-1.json");
    assert_eq!(
        public_differences(&read("v1-internal-1.json")["status"], &render(&world.job, &world.state())),
        [""; 0]
    );
    assert_eq!((world.membership().revision(), world.membership().world_size()), (6, 4));
}

#[test]
fn a_state_that_is_damaged_or_of_a_later_release_is_refused() {
    let load = |version, compressed, data: &str| {
        let internal = Some(InternalState { version, compressed, data: data.into() });
        let status = Some(HorovodJobStatus { internal, ..HorovodJobStatus::default() });
        State::load(&HorovodJob { status, ..World::new(1, 0).job })
    };
    assert!(matches!(load(2, false, "{}"), Err(UnreadableState::NewerVersion(2))));
    assert!(matches!(load(1, true, "AAAA"), Err(UnreadableState::Compression)));
    assert!(matches!(load(1, false, "{"), Err(UnreadableState::Json(_))));
}

#[test]
fn progress_is_an_observation_and_a_new_pod_is_a_decision() {
    let mut world = World::running(1, 0);
    world.observed.now = world.observed.now + Duration::from_secs(5);
    world.report(&world.name(0)).processes[0].throughput =
        Some(Throughput { membership_id: MembershipId(1), step: 5, ..Throughput::default() });
    assert_eq!(world.plan().change, Change::Observations);
    world.remove_pod(&world.name(0));
    assert_eq!(world.plan().change, Change::Decisions);
}

#[test]
fn a_job_with_too_many_processes_gets_no_pods_and_says_why() {
    let mut world = World::new(MAX_RANKS / 256 + 1, 0);
    world.job.spec.slots_per_worker = Some(256);
    world.settle();
    world.assert_says("InvalidTemplate", "32768 processes at most");
    assert!(world.created.is_empty());
}

/// Makes names, addresses and ports that compress as badly as they can.
struct Noise(u64);

impl Noise {
    fn next(&mut self) -> u16 {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 40) as u16
    }

    fn text(&mut self, length: usize) -> String {
        (0..length).filter_map(|_| char::from_digit(u32::from(self.next()) % 36, 36)).collect()
    }

    /// Pods are replaced one by one, so each has a generation of its own.
    fn pod_name(&mut self, job: &str, index: u32) -> String {
        format!("{job}-{index}-abcde-{}", 100_000 + u32::from(self.next()))
    }

    fn members(&mut self, job: &str, workers: u32) -> Vec<Member> {
        let member = |index| Member {
            worker: WorkerId(self.pod_name(job, index)),
            host: Host {
                address: Ipv6Addr::from([(); 8].map(|()| self.next())).into(),
                ports: (0..MAX_RANKS / workers).map(|_| self.next()).collect(),
            },
            incarnation: self.next().into(),
            finished: false,
        };
        (0..workers).map(member).collect()
    }
}

/// Its template has been edited twice, so it has a full set each of members, joiners and leavers, and
/// all the leavers have got SIGTERM.
#[test]
fn the_status_of_the_largest_job_fits_into_etcd_with_room_for_its_spec() {
    const ETCD_LIMIT: usize = 1536 << 10;
    const ROOM_FOR_SPEC: usize = 96 << 10;
    for (workers, node_name_length) in [
        (MAX_REPLICAS, 48),
        (MAX_REPLICAS, 253),
        (MAX_REPLICAS / 2, 96),
        (MAX_REPLICAS / 4, 96),
        (MAX_RANKS / 256, 253),
    ] {
        let mut noise = Noise(1);
        let mut world = World::new(workers, 0);
        let job = noise.text(45);
        let [members, joiners, leavers] = [(); 3].map(|()| noise.members(&job, workers));
        let termination = |leaver: &Member| json!({"worker": leaver.worker, "rank": noise.next(), "since": 1_800_000_000_000 + u64::from(noise.next())});
        let terminations: Vec<_> = leavers.iter().map(termination).collect();
        for member in &members {
            let pod = json!({"spec": {"containers": [], "nodeName": noise.text(node_name_length)}});
            world.observed.pods.insert(member.worker.0.clone(), serde_json::from_value(pod).unwrap());
        }
        let incident = |_| json!({"time": "2030-01-01T00:00:00Z", "reason": "WorkerFailed", "message": noise.text(1024), "pod": job, "lastLines": noise.text(2048)});
        let mut state = State {
            incidents: serde_json::from_value((0..10).map(incident).collect()).unwrap(),
            pods: (0..)
                .zip(&joiners)
                .map(|(index, joiner)| WorkerPod { index, name: joiner.worker.0.clone() })
                .collect(),
            member_nodes: node_records::of_members(&members, &State::default(), &world.observed),
            ..State::default()
        };
        let elasticity = json!({"Entered": {"joiners": joiners, "leavers": leavers}});
        state.membership = serde_json::from_value(json!({"stage": "Running", "members": members, "elasticity": elasticity, "terminations": terminations})).unwrap();

        world.job.status = Some(render(&world.job, &state));
        let size = json!(world.job.status).to_string().len();
        assert!(
            size + ROOM_FOR_SPEC < ETCD_LIMIT,
            "{size} bytes for {workers} workers on nodes with names of {node_name_length}"
        );
        assert!(world.state() == state);
        let listed = crate::all_members(world.status().internal.as_ref().unwrap()).unwrap();
        assert!(listed.iter().map(|member| &member.pod).eq(members.iter().map(|member| &member.worker.0)));
    }
}
