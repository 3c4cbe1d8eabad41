// Not a module: the doc examples `include!` this expression. It starts a mock of OpenAI's API on loopback, which
// answers one call with "Hi", and evaluates to the mock's base URL.
{
    use std::io::{Read, Write};

    const BODY: &str = concat!(
        r#"data: {"model":"m","choices":[{"index":0,"delta":{"content":"Hi"}}]}"#,
        "\n\n",
        r#"data: {"choices":[{"index":0,"delta":{},"finish_reason":"stop"}]}"#,
        "\n\ndata: [DONE]\n\n",
    );
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/v1", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        let (mut socket, _) = listener.accept()?;
        socket.read_exact(&mut [0])?;
        let length = BODY.len();
        write!(socket, "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ncontent-length: {length}\r\n\r\n{BODY}")?;
        // Closing a socket with unread input would reset the connection.
        std::io::copy(&mut socket, &mut std::io::sink())
    });
    url
}
