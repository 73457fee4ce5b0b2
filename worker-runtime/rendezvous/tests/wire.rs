//! The client and the server over real TLS on loopback.
#![allow(clippy::unwrap_used)]

use std::sync::Arc;

use roundel_rendezvous::membership::{Ledger, Stage};
use roundel_rendezvous::{
    Client, Directive, EpochKey, Gate, Hello, Host, Identity, Order, Refusal, Report, SERVER_NAME, Server,
    Switchboard, Uplink, WorkerId,
};
use tokio::net::TcpListener;
use tokio::sync::{mpsc, watch};

/// A test double for TokenReview: it admits anyone to the job "ours".
struct OneJobGate {
    leader: Option<String>,
}

impl Gate for OneJobGate {
    type Job = ();

    async fn admit(&self, hello: Hello) -> Result<Identity<()>, Refusal> {
        match &self.leader {
            Some(leader) => Err(Refusal::Elsewhere(leader.clone())),
            None if hello.job == "ours" => Ok(Identity { job: (), worker: WorkerId("w".into()) }),
            None => Err(Refusal::Denied("not your job".into())),
        }
    }
}

struct Pems(String, String);

fn certificate() -> Pems {
    let made = rcgen::generate_simple_self_signed([SERVER_NAME.to_owned()]).unwrap();
    Pems(made.cert.pem(), made.signing_key.serialize_pem())
}

struct Hosted {
    address: String,
    switchboard: Arc<Switchboard<()>>,
    changes: mpsc::UnboundedReceiver<()>,
    task: tokio::task::JoinHandle<()>,
}

async fn host(address: &str, pems: &Pems, leader: Option<String>) -> Hosted {
    let listener = TcpListener::bind(address).await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let (changed, changes) = mpsc::unbounded_channel();
    let switchboard = Arc::new(Switchboard::new(move |()| changed.send(()).unwrap_or_default()));
    let server = Server::new(&pems.0, &pems.1, OneJobGate { leader }, switchboard.clone()).unwrap();
    Hosted { address, switchboard, changes, task: tokio::spawn(server.serve(listener)) }
}

struct Agent {
    report: watch::Sender<Report>,
    directives: watch::Receiver<Option<Directive>>,
    outcomes: mpsc::UnboundedReceiver<Result<(), String>>,
}

fn agent(address: &str, authority: &str, job: &str) -> Agent {
    let (report, reports) =
        watch::channel(Report::idle(Host { address: [127, 0, 0, 1].into(), ports: vec![1] }));
    let (sender, directives) = watch::channel(None);
    let (outcome, outcomes) = mpsc::unbounded_channel();
    let client = Client::new(address.into(), authority, job.into(), "/dev/null".into()).unwrap();
    tokio::spawn(client.run(Uplink { reports, directives: sender }, move |result| {
        outcome.send(result.map_err(String::from)).unwrap_or_default();
    }));
    Agent { report, directives, outcomes }
}

fn announce(hosted: &Hosted, revision: u64, stage: Stage) {
    hosted.switchboard.announce(&(), Ledger { revision, stage, ..Ledger::default() }, EpochKey(Vec::new()));
}

#[tokio::test]
async fn a_new_server_hears_the_whole_state_again_and_cannot_undo_a_newer_directive() {
    let pems = certificate();
    let first = host("127.0.0.1:0", &pems, None).await;
    let mut agent = agent(&first.address, &pems.0, "ours");
    agent.report.send_modify(|report| report.leaving = true);
    announce(&first, 5, Stage::default());
    agent.directives.changed().await.unwrap();
    first.task.abort();
    first.task.await.unwrap_err();

    let mut second = host(&first.address, &pems, None).await;
    announce(&second, 4, Stage::Failed);
    second.changes.recv().await.unwrap();
    assert!(second.switchboard.heard(&(), |_| true)[&WorkerId("w".into())].report.leaving);
    announce(&second, 6, Stage::Complete);
    agent.directives.changed().await.unwrap();
    assert_eq!(agent.directives.borrow().clone().unwrap().order, Order::Exit { success: true });
}

#[tokio::test]
async fn a_refused_agent_learns_why_and_is_never_heard() {
    let pems = certificate();
    let hosted = host("127.0.0.1:0", &pems, None).await;
    let mut agent = agent(&hosted.address, &pems.0, "theirs");
    assert_eq!(agent.outcomes.recv().await.unwrap(), Err("refused: not your job".into()));
    assert_eq!(hosted.switchboard.connections(), 0);
}

#[tokio::test]
async fn an_agent_keeps_its_token_from_a_server_of_another_authority() {
    let hosted = host("127.0.0.1:0", &certificate(), None).await;
    let mut agent = agent(&hosted.address, &certificate().0, "ours");
    assert!(agent.outcomes.recv().await.unwrap().unwrap_err().contains("certificate"));
}

#[tokio::test]
async fn an_agent_follows_a_redirect() {
    let pems = certificate();
    let mut leader = host("127.0.0.1:0", &pems, None).await;
    let follower = host("127.0.0.1:0", &pems, Some(leader.address.clone())).await;
    let _agent = agent(&follower.address, &pems.0, "ours");
    leader.changes.recv().await.unwrap();
    assert_eq!((leader.switchboard.connections(), follower.switchboard.connections()), (1, 0));
}

/// Running jobs keep their agents through an operator upgrade, so these lines are permanent.
#[test]
fn version_1_messages_keep_their_form() {
    let report = r#"{"host":{"address":"127.0.0.1","ports":[7]},"attempt":2,"processes":[{"rank":0,"trouble":{"Absent":"y"},"exit":{"code":137,"reason":"SIGKILL","cause":"Own","at":5,"last_lines":"x"}}],"leaving":false}"#;
    assert_eq!(serde_json::to_string(&serde_json::from_str::<Report>(report).unwrap()).unwrap(), report);
    for directive in [
        r#"{"revision":1,"order":"Wait"}"#,
        r#"{"revision":2,"order":{"Run":{"attempt":1,"roster":{"epoch":1,"key":"00ff","hosts":[{"address":"::1","ports":[7]}],"position":0},"finishing":false}}}"#,
        r#"{"revision":3,"order":{"Exit":{"success":true}}}"#,
    ] {
        assert_eq!(
            serde_json::to_string(&serde_json::from_str::<Directive>(directive).unwrap()).unwrap(),
            directive
        );
    }
}

#[test]
fn version_1_messages_of_elastic_jobs_keep_their_form() {
    let report = r#"{"host":{"address":"::1","ports":[7]},"attempt":1,"life":9,"processes":[{"rank":0,"trouble":null,"exit":null,"progress":{"epoch":3,"activity":"Training","synced":true}}],"leaving":true,"silent":[{"peer":"[::1]:8","overdue":false}]}"#;
    assert_eq!(serde_json::to_string(&serde_json::from_str::<Report>(report).unwrap()).unwrap(), report);
    for directive in [
        r#"{"revision":2,"order":{"Run":{"attempt":1,"life":9,"roster":{"epoch":3,"key":"00","hosts":[],"position":0,"elastic":{"role":"Joiner","sound_since":2}},"finishing":false}}}"#,
        r#"{"revision":3,"order":"Abandon"}"#,
    ] {
        assert_eq!(
            serde_json::to_string(&serde_json::from_str::<Directive>(directive).unwrap()).unwrap(),
            directive
        );
    }
}

#[test]
fn version_1_messages_on_progress_and_checkpoints_keep_their_form() {
    let report = r#"{"host":{"address":"::1","ports":[7]},"attempt":1,"processes":[{"rank":0,"trouble":null,"exit":null,"pace":{"epoch":3,"step":9,"training_milliseconds":8,"steps_per_hour":7,"rolled_back":6},"saves":{"saved":[5,4],"resumed":3,"damage":"x","problem":"y","tried_at":2}}],"leaving":false}"#;
    assert_eq!(serde_json::to_string(&serde_json::from_str::<Report>(report).unwrap()).unwrap(), report);
    let directive = r#"{"revision":2,"order":{"Run":{"attempt":2,"roster":{"epoch":3,"key":"00","hosts":[],"position":0,"checkpointed":true},"finishing":false}}}"#;
    assert_eq!(
        serde_json::to_string(&serde_json::from_str::<Directive>(directive).unwrap()).unwrap(),
        directive
    );
}
