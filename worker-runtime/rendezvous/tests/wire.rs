//! The client and the server over real TLS on loopback.
#![allow(clippy::unwrap_used)]

use std::sync::Arc;

use roundel_membership::machine::{FailureCause, Stage};
use roundel_membership::{Directive, Host, MembershipKey, Order, Report, WorkerId};
use roundel_rendezvous::{
    Authenticator, Client, Connection, ConnectionRegistry, Hello, Identity, Refusal, SERVER_NAME, Server,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::{mpsc, watch};
use tokio_rustls::rustls::{self, pki_types::pem::PemObject};

/// A test double for TokenReview: it admits anyone to the job "ours", and what follows that is the tenant.
struct AuthenticatorDouble {
    leader: Option<String>,
}

impl Authenticator for AuthenticatorDouble {
    type Job = ();

    async fn admit(&self, hello: Hello) -> Result<Identity<()>, Refusal> {
        match &self.leader {
            Some(leader) => Err(Refusal::Elsewhere(leader.clone())),
            None if let Some(tenant) = hello.job.strip_prefix("ours") => {
                Ok(Identity { job: (), worker: WorkerId(format!("w{}", hello.token)), tenant: tenant.into() })
            }
            None => Err(Refusal::Denied("not your job".into())),
        }
    }

    fn on_shed(&self) {}
}

struct Pems(String, String);

fn certificate() -> Pems {
    let made = rcgen::generate_simple_self_signed([SERVER_NAME.to_owned()]).unwrap();
    Pems(made.cert.pem(), made.signing_key.serialize_pem())
}

struct RunningServer {
    address: String,
    registry: Arc<ConnectionRegistry<()>>,
    changes: mpsc::UnboundedReceiver<()>,
    task: tokio::task::JoinHandle<()>,
}

async fn start_server(address: &str, pems: &Pems, leader: Option<String>) -> RunningServer {
    let listener = TcpListener::bind(address).await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let (changed, changes) = mpsc::unbounded_channel();
    let registry = Arc::new(ConnectionRegistry::new(move |()| changed.send(()).unwrap_or_default()));
    let server = Server::new(&pems.0, &pems.1, AuthenticatorDouble { leader }, registry.clone()).unwrap();
    RunningServer { address, registry, changes, task: tokio::spawn(server.serve(listener)) }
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
    tokio::spawn(client.run(Connection { reports, directives: sender }, move |result| {
        outcome.send(result.map_err(String::from)).unwrap_or_default();
    }));
    Agent { report, directives, outcomes }
}

fn announce(running: &RunningServer, revision: u64, stage: Stage) {
    running.registry.announce(
        &(),
        serde_json::from_value(serde_json::json!({"revision": revision, "stage": stage})).unwrap(),
        MembershipKey(Vec::new()),
    );
}

#[tokio::test]
async fn a_new_server_gets_the_whole_state_again_and_cannot_undo_a_newer_directive() {
    let pems = certificate();
    let first = start_server("127.0.0.1:0", &pems, None).await;
    let mut agent = agent(&first.address, &pems.0, "ours");
    agent.report.send_modify(|report| report.leaving = true);
    announce(&first, 5, Stage::default());
    agent.directives.changed().await.unwrap();
    first.task.abort();
    first.task.await.unwrap_err();

    let mut second = start_server(&first.address, &pems, None).await;
    announce(&second, 4, Stage::Failed { cause: FailureCause::BackoffLimitExceeded });
    second.changes.recv().await.unwrap();
    assert!(second.registry.last_report(&(), |_| true)[&WorkerId("w".into())].report.leaving);
    announce(&second, 6, Stage::Complete);
    agent.directives.changed().await.unwrap();
    assert_eq!(agent.directives.borrow().clone().unwrap().order, Order::Exit { success: true });
}

#[tokio::test]
async fn a_refused_agent_learns_why_and_is_never_heard() {
    let pems = certificate();
    let running = start_server("127.0.0.1:0", &pems, None).await;
    let mut agent = agent(&running.address, &pems.0, "theirs");
    assert_eq!(agent.outcomes.recv().await.unwrap(), Err("refused: not your job".into()));
    assert_eq!(running.registry.connections(), 0);
}

#[tokio::test]
async fn an_agent_keeps_its_token_from_a_server_of_another_authority() {
    let running = start_server("127.0.0.1:0", &certificate(), None).await;
    let mut agent = agent(&running.address, &certificate().0, "ours");
    assert!(agent.outcomes.recv().await.unwrap().unwrap_err().contains("certificate"));
}

#[tokio::test]
async fn an_agent_follows_a_redirect() {
    let pems = certificate();
    let mut leader = start_server("127.0.0.1:0", &pems, None).await;
    let follower = start_server("127.0.0.1:0", &pems, Some(leader.address.clone())).await;
    let _agent = agent(&follower.address, &pems.0, "ours");
    leader.changes.recv().await.unwrap();
    assert_eq!((leader.registry.connections(), follower.registry.connections()), (1, 0));
}

type RawClient = tokio_rustls::client::TlsStream<TcpStream>;

async fn connect_from(source: [u8; 4], running: &RunningServer) -> TcpStream {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind((source, 0).into()).unwrap();
    socket.connect(running.address.parse().unwrap()).await.unwrap()
}

/// A client that is admitted as `worker`, and then sends whatever the test likes.
async fn raw_client(running: &RunningServer, pems: &Pems, tenant: &str, worker: usize) -> RawClient {
    let mut roots = rustls::RootCertStore::empty();
    roots.add(PemObject::from_pem_slice(pems.0.as_bytes()).unwrap()).unwrap();
    #[allow(deprecated, reason = "the agents use ring too")]
    let config = rustls::ClientConfig::builder().with_root_certificates(roots).with_no_client_auth();
    let connector = tokio_rustls::TlsConnector::from(Arc::new(config));
    let stream = connect_from([127, 0, 0, 1], running).await;
    let mut stream = connector.connect(SERVER_NAME.try_into().unwrap(), stream).await.unwrap();
    send_line(&mut stream, &format!(r#"{{"version":1,"job":"ours{tenant}","token":"{worker}"}}"#)).await;
    let mut reply = [0; 11];
    stream.read_exact(&mut reply).await.unwrap();
    assert_eq!(&reply, b"\"Admitted\"\n");
    stream
}

async fn send_line(client: &mut RawClient, line: &str) {
    let _ = client.write_all(format!("{line}\n").as_bytes()).await;
    let _ = client.flush().await;
}

async fn await_close(stream: &mut (impl AsyncReadExt + Unpin)) {
    assert_eq!(stream.read(&mut [0]).await.unwrap_or(0), 0);
}

fn report_of(bytes: usize, processes: usize) -> String {
    let (padding, processes) = ("x".repeat(bytes), vec![r#"{"rank":0}"#; processes].join(","));
    format!(
        r#"{{"host":{{"address":"::1","ports":[7]}},"attempt":1,"processes":[{processes}],"leaving":false,"newer":"{padding}"}}"#
    )
}

#[tokio::test]
async fn silent_connections_are_dropped_and_keep_no_agent_out() {
    let pems = certificate();
    let running = start_server("127.0.0.1:0", &pems, None).await;
    let mut silent = Vec::new();
    for _ in 0..400 {
        silent.push(connect_from([127, 0, 0, 2], &running).await);
        tokio::task::yield_now().await;
    }
    assert_eq!(agent(&running.address, &pems.0, "ours").outcomes.recv().await.unwrap(), Ok(()));
    let still_open = silent.iter().filter(|stream| stream.try_read(&mut [0]).is_err()).count();
    assert!(still_open <= 16, "{still_open}");
    for stream in &mut silent {
        await_close(stream).await;
    }
}

#[tokio::test]
async fn a_worker_has_one_connection_and_its_reports_have_limits() {
    let pems = certificate();
    let running = start_server("127.0.0.1:0", &pems, None).await;
    let mut older = raw_client(&running, &pems, "", 0).await;
    for report in [report_of(4 << 20, 1), report_of(0, 2), report_of(0, 100_000), "[".repeat(9999)] {
        let mut newer = raw_client(&running, &pems, "", 0).await;
        await_close(&mut older).await;
        send_line(&mut newer, &report).await;
        await_close(&mut newer).await;
    }
    assert!(running.registry.last_report(&(), |_| true).is_empty());
}

#[tokio::test]
async fn a_tenant_that_has_used_up_its_memory_leaves_that_of_the_others() {
    let pems = certificate();
    let mut running = start_server("127.0.0.1:0", &pems, None).await;
    let (large, mut clients) = (report_of(4_000_000, 1), Vec::new());
    for (worker, tenant) in ["a"; 9].into_iter().chain(["b"]).enumerate() {
        let mut client = raw_client(&running, &pems, tenant, worker).await;
        send_line(&mut client, &large).await;
        if worker == 8 {
            await_close(&mut client).await
        } else {
            running.changes.recv().await.unwrap()
        }
        clients.push(client);
    }
    while !running.registry.last_report(&(), |_| true).contains_key(&WorkerId("w9".into())) {
        running.changes.recv().await.unwrap();
    }
    assert_eq!(running.registry.last_report(&(), |_| true).len(), 9);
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
    let saving = report.replace(r#""tried_at":2}"#, r#""tried_at":2},"saves_on_stop":true"#);
    for report in [report, &saving] {
        assert_eq!(serde_json::to_string(&serde_json::from_str::<Report>(report).unwrap()).unwrap(), report);
    }
    let directive = r#"{"revision":2,"order":{"Run":{"attempt":2,"roster":{"epoch":3,"key":"00","hosts":[],"position":0,"checkpointed":true},"finishing":false}}}"#;
    assert_eq!(
        serde_json::to_string(&serde_json::from_str::<Directive>(directive).unwrap()).unwrap(),
        directive
    );
}

#[test]
fn version_1_messages_on_stalls_and_stragglers_keep_their_form() {
    let report = r#"{"host":{"address":"::1","ports":[7]},"attempt":1,"processes":[{"rank":0,"trouble":null,"exit":null,"diagnosis":{"epoch":3,"stall":{"seconds":61,"ranks":1,"missing":[{"rank":1,"tensors":["x"],"silent":false}]},"slow":[2],"figures":[[1,2,3,4]]}}],"leaving":false}"#;
    assert_eq!(serde_json::to_string(&serde_json::from_str::<Report>(report).unwrap()).unwrap(), report);
}
