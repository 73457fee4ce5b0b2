//! The framing on buffers, and the handshake and the listener on loopback.
#![allow(clippy::unwrap_used)]

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use roundel_net::framing::{self, Decoder};
use roundel_net::handshake::{Authenticated, ConnectError, Connector, Key, SignedStream};
use roundel_net::listener::{AcceptThread, Limits, Listener, Rejection, WhenFull};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

#[test]
fn messages_and_bytes_share_a_stream_and_each_has_a_limit() {
    let mut stream = Vec::new();
    framing::write(&mut stream, &"a\nb").unwrap();
    framing::write_bytes(&mut stream, b"\n\xff\0").unwrap();
    assert_eq!(stream, b"\"a\\nb\"\n3\n\n\xff\0");

    let mut input = &stream[..];
    assert_eq!(framing::read::<String>(&mut input, 6).unwrap(), "a\nb");
    assert_eq!(framing::read_bytes(input, 2).unwrap_err().kind(), ErrorKind::QuotaExceeded);
    assert_eq!(framing::read_bytes(&input[..4], 3).unwrap_err().kind(), ErrorKind::UnexpectedEof);
    assert_eq!(framing::read_bytes(&mut input, 3).unwrap(), b"\n\xff\0");
    assert_eq!(framing::read::<String>(input, 6).unwrap_err().kind(), ErrorKind::UnexpectedEof);
    assert_eq!(framing::read::<String>(&stream[..], 5).unwrap_err().kind(), ErrorKind::QuotaExceeded);
}

#[test]
fn a_decoder_finds_the_same_messages_in_pieces_of_any_size_and_stops_at_an_endless_one() {
    let stream: Vec<u8> = (0..200).flat_map(|number| framing::encode(&number).unwrap()).collect();
    for piece_bytes in [1, 2, 7, stream.len()] {
        let mut decoder = Decoder::default();
        let mut numbers = Vec::<u32>::new();
        for piece in stream.chunks(piece_bytes) {
            decoder.extend(piece);
            while let Some(number) = decoder.decode(3).unwrap() {
                numbers.push(number);
            }
        }
        assert_eq!(numbers, Vec::from_iter(0..200));
        decoder.extend(b"1234");
        assert_eq!(decoder.decode::<u32>(3).unwrap_err().kind(), ErrorKind::QuotaExceeded);
    }
}

fn bind() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

/// The server 0, whose secret is "job".
fn serve(limits: Limits) -> (AcceptThread, SocketAddr, Receiver<Authenticated>) {
    let (listener, address) = bind();
    let (sender, peers) = channel();
    let on_peer = move |peer| sender.send(peer).unwrap();
    let thread = AcceptThread::spawn([listener.into()], limits, &Key::new(b"job", "test"), 0, on_peer);
    (thread.unwrap(), address, peers)
}

async fn connect(address: SocketAddr, secret: &[u8], server: u64) -> Result<Authenticated, ConnectError> {
    Connector::start(&address.into(), &Key::new(secret, "test"), 7, server)?.finish().await
}

fn await_close(mut stream: &TcpStream) {
    stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    assert_ne!(
        stream.read_to_end(&mut Vec::new()).err().map(|error| error.kind()),
        Some(ErrorKind::WouldBlock)
    );
}

#[tokio::test]
async fn only_a_client_with_the_key_that_wants_this_server_gets_through() {
    let (thread, address, peers) = serve(Limits::for_peers(1));
    assert!(matches!(connect(address, b"other", 0).await, Err(ConnectError::WrongKey)));
    assert!(matches!(connect(address, b"job", 1).await, Err(ConnectError::WrongKey)));
    let mut garbage = TcpStream::connect(address).unwrap();
    garbage.write_all(&[1; 56]).unwrap();
    await_close(&garbage);
    assert_eq!(connect(address, b"job", 0).await.unwrap().peer, 0);
    assert_eq!(peers.recv().unwrap().peer, 7);
    drop(thread);
    assert!(peers.recv().is_err());
}

#[tokio::test]
async fn a_client_sends_nothing_to_another_program() {
    let (listener, address) = bind();
    let other_program = std::thread::spawn(move || {
        let mut stream = listener.accept().unwrap().0;
        stream.write_all(b"hello\n").unwrap();
        stream.read(&mut [0]).unwrap()
    });
    assert!(matches!(connect(address, b"job", 0).await, Err(ConnectError::WrongProtocol)));
    assert_eq!(other_program.join().unwrap(), 0);
}

#[tokio::test]
async fn silent_connections_give_way_to_a_peer_the_oldest_first() {
    let limits = Limits { max_pending: 4, timeout: Duration::from_secs(600), ..Limits::for_peers(0) };
    let (_thread, address, _peers) = serve(limits);
    let silent: Vec<_> = (0..20).map(|_| TcpStream::connect(address).unwrap()).collect();
    connect(address, b"job", 0).await.unwrap();
    silent[..17].iter().for_each(await_close);
}

#[tokio::test]
async fn a_full_listener_that_waits_takes_the_next_connection_after_a_timeout() {
    let (socket, address) = bind();
    let timeout = Duration::from_millis(50);
    let limits = Limits { max_pending: 1, when_full: WhenFull::Wait, max_pending_per_address: None, timeout };
    let mut is_first = true;
    let mut listener = Listener::new(socket, limits, |socket| {
        let hangs = std::mem::take(&mut is_first);
        async move { if hangs { std::future::pending().await } else { Ok(socket) } }
    })
    .unwrap();
    let clients = [(); 2].map(|()| TcpStream::connect(address).unwrap());
    assert_eq!(listener.accept().await.err(), Some(Rejection::OverLimit));
    await_close(&clients[0]);
    assert!(listener.accept().await.is_ok());
}

#[tokio::test]
async fn a_signed_message_cannot_be_altered_repeated_reflected_or_moved_to_another_connection() {
    let (_thread, address, peers) = serve(Limits::for_peers(1));
    let raw = |end: &Authenticated| {
        BufReader::new(tokio::net::TcpStream::from_std(end.socket.try_clone().unwrap().into()).unwrap())
    };
    let mut earlier_line = String::new();
    for case in ["repeated", "moved", "altered", "reflected"] {
        let client = connect(address, b"job", 0).await.unwrap();
        let server = peers.recv().unwrap();
        let (mut raw_client, mut raw_server) = (raw(&client), raw(&server));
        let [mut client, mut server] = [client, server].map(|end| SignedStream::new(end, 1000).unwrap());
        client.send(&"yes").await.unwrap();
        let mut line = String::new();
        raw_server.read_line(&mut line).await.unwrap();
        match case {
            "repeated" => {
                raw_client.write_all(line.repeat(2).as_bytes()).await.unwrap();
                assert_eq!(server.receive::<String>().await.unwrap(), "yes");
            }
            "moved" => raw_client.write_all(earlier_line.as_bytes()).await.unwrap(),
            "altered" => raw_client.write_all(line.replace("yes", "no").as_bytes()).await.unwrap(),
            _ => raw_server.write_all(line.as_bytes()).await.unwrap(),
        }
        let receiver = if case == "reflected" { &mut client } else { &mut server };
        assert_eq!(receiver.receive::<String>().await.unwrap_err().kind(), ErrorKind::InvalidData, "{case}");
        earlier_line = line;
    }
}
