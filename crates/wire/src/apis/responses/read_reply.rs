//! Reads only the text and stop reason of a Responses reply, for the cache. No call is translated to this API.

use crate::apis::ReplyReader;
use crate::json::{Fields, Result, unsupported};
use crate::neutral::{Stop, StreamEvent};

pub struct Reader;

fn read_item(item: &Fields, events: &mut Vec<StreamEvent>) -> Result<()> {
    match item.str_or_empty("type").as_str() {
        "reasoning" => {}
        "message" => {
            events.extend(item.objects("content").iter().map(|part| match part.str_or_empty("type").as_str() {
                "refusal" => StreamEvent::Stop(Stop::Refused),
                _ => StreamEvent::Text(part.str_or_empty("text")),
            }))
        }
        other => return unsupported("output", other),
    }
    Ok(())
}

impl ReplyReader for Reader {
    fn unstreamed(&mut self, reply: Fields, events: &mut Vec<StreamEvent>) -> Result<()> {
        reply.objects("output").iter().try_for_each(|item| read_item(item, events))?;
        events.push(StreamEvent::Stop(if reply.str_or_empty("status") == "completed" {
            Stop::Natural
        } else {
            Stop::Unknown
        }));
        Ok(())
    }

    /// Also reads each finished item, because some servers leave the output out of `response.completed`.
    fn chunk(&mut self, mut chunk: Fields, events: &mut Vec<StreamEvent>) -> Result<()> {
        match chunk.str_or_empty("type").as_str() {
            "response.output_item.done" => read_item(&chunk.take_object("item")?, events),
            "response.completed" => self.unstreamed(chunk.take_object("response")?, events),
            _ => Ok(()),
        }
    }
}
