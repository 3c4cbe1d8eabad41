//! Stream events, complete replies and broken streams.

use serde_json::json;
use tidegate::{AnthropicBackend, Backend, Error, Event, GeminiBackend, Message, Request, Stop};
use tidegate_sim::{Provider, Spec};

use crate::harness::to_sim;
use crate::mock::{Script, pause};
use crate::support::*;

async fn vendor_backends(provider: &Provider) -> [Backend; 3] {
    let hub = hub(to_sim(provider), "").await;
    [
        built(openai(&hub)),
        built(AnthropicBackend::builder("claude-haiku-4-5").base_url(URL).hub(&hub)),
        built(GeminiBackend::builder("models/gemini-2.5-flash").base_url(URL).hub(&hub)),
    ]
}

fn streamed_and_unstreamed(request: Request) -> [Request; 2] {
    [request.clone(), request.unstreamed()]
}

#[tokio::test(start_paused = true)]
async fn every_backend_streams_text_and_ends_with_usage() {
    for llm in vendor_backends(&Provider::new(Spec::DEFAULT)).await {
        let (mut chat, mut pieces, mut ends) = (llm.chat(hello()), Vec::new(), Vec::new());
        while let Some(event) = chat.next().await {
            match event.unwrap() {
                Event::Text(text) if ends.is_empty() => pieces.push(text),
                Event::End(reply) => ends.push(reply),
                other => panic!("{other:?}"),
            }
        }
        let [reply] = &ends[..] else { panic!("{ends:?}") };
        assert!(pieces.len() > 1, "{llm:?}");
        assert_eq!((&reply.text, reply.stop, reply.attempts), (&pieces.concat(), Stop::Natural, 1));
        assert!(reply.usage.is_some_and(|usage| usage.input > 0 && usage.output > 0), "{llm:?}");
        assert!(reply.served_by.ends_with(llm.model()));
    }
}

#[tokio::test(start_paused = true)]
async fn every_backend_carries_a_tool_call_and_its_result() {
    let with_tool =
        |messages: &[Message]| Request::new(messages).tool("tides", "Tide times", json!({"type": "object"}));
    for llm in vendor_backends(&Provider::new(Spec::DEFAULT)).await {
        for request in streamed_and_unstreamed(with_tool(&hello())) {
            let asked = llm.complete(request).await.unwrap();
            let [call] = &asked.tool_calls[..] else { panic!("{asked:?}") };
            assert_eq!((&*call.name, asked.stop), ("tides", Stop::ToolCalls));
            assert_eq!(call.parse::<serde_json::Value>().unwrap(), json!({"query": "tide"}));

            let messages = [Message::user("Hello"), asked.message.clone(), Message::tool_result(call, "06:12")];
            let answered = llm.complete(with_tool(&messages)).await.unwrap();
            assert!(answered.tool_calls.is_empty() && !answered.text.is_empty(), "{llm:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_cut_stream_is_never_a_success_on_any_backend() {
    for llm in vendor_backends(&Provider::new(Spec::DEFAULT)).await {
        let error = llm.complete(Request::new(&hello()).header("x-sim-fault", "cut")).await.unwrap_err();
        assert!(error.transport().is_some_and(|error| error.status == 502), "{llm:?}: {error:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_broken_stream_yields_its_text_and_then_an_error_with_the_partial_reply() {
    let overloaded = json!({"error": {"type": "overloaded_error", "message": "Busy"}});
    let breaks = [
        saying("High ").then_break(),
        saying("High "),
        saying("High ").send("data: [DONE]\n\n"),
        events(saying("High "), &[overloaded]),
    ];
    for script in breaks {
        let (mock, llm) = scripted([script], retries_without_jitter(3)).await;
        let mut chat = llm.chat(hello());
        assert!(matches!(chat.next().await, Some(Ok(Event::Text(text))) if text == "High "));
        let error = chat.next().await.unwrap().unwrap_err();
        assert!(matches!(&error, Error::StreamBroken(broken) if broken.partial.text == "High "), "{error:?}");
        assert!(!error.is_final() && chat.next().await.is_none());
        assert_eq!(mock.seen().len(), 1, "nothing is replayed after content");
    }
}

#[tokio::test(start_paused = true)]
async fn incomplete_tool_calls_are_never_returned() {
    let call = |index, arguments| {
        delta(
            json!({"tool_calls": [{"index": index, "id": format!("functions.pay:{index}"), "function": {"name": "pay", "arguments": arguments}}]}),
        )
    };
    let begun = events(Script::stream(), &[call(0, "{}"), call(1, r#"{"amount": 1"#)]);
    let (_, llm) = scripted(
        [begun.clone().then_break(), ending(begun.clone(), "tool_calls"), ending(begun, "length")],
        retries_without_jitter(0),
    )
    .await;
    for _ in 0..2 {
        assert!(matches!(llm.chat(hello()).next().await, Some(Err(Error::StreamBroken(_)))));
    }
    let reply = llm.complete(hello()).await.unwrap();
    let ids: Vec<_> = reply.tool_calls.iter().map(|call| &call.id).collect();
    assert_eq!((reply.stop, ids), (Stop::Length, vec![&"functions.pay:0".to_owned()]));
}

#[tokio::test(start_paused = true)]
async fn a_streamed_reply_has_its_cost_and_an_unstreamed_response_is_accepted() {
    let whole = json!({"choices": [{"message": {"content": "Whole"}, "finish_reason": "stop"}]});
    let mock = crate::mock::Mock::playing([answer("Hi"), Script::status(200, &whole.to_string())]);
    let llm = built(openai(&hub(mock.dial(), "[prices]\n'gpt-4o-mini' = {input = 1, output = 10}").await));
    assert!((llm.complete(hello()).await.unwrap().cost.unwrap() - 0.002).abs() < 1e-9);
    assert!(matches!(llm.chat(hello()).next().await, Some(Ok(Event::Text(text))) if text == "Whole"));
}

#[tokio::test(start_paused = true)]
async fn dropping_a_call_closes_its_connection_and_stops_its_retries() {
    let (mock, llm) =
        scripted([saying("High ").wait(100.0), Script::error(500, "oops")], retries_without_jitter(3)).await;
    let mut chat = llm.chat(hello());
    chat.next().await.unwrap().unwrap();
    drop(chat);
    pause(1.0).await;
    assert!(mock.connections.lock().unwrap()[0].1.is_some());

    assert!(tokio::time::timeout(secs(0.2), llm.complete(hello())).await.is_err());
    pause(60.0).await;
    assert_eq!(mock.seen().len(), 2);
}
