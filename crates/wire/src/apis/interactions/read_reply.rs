//! Reads a reply for the response cache. No call is translated to this API, so any output but text is an error.

use crate::apis::ReplyReader;
use crate::json::{Fields, Result, unsupported};
use crate::neutral::{Stop, StreamEvent};

pub struct Reader;

fn read_content(content: &Fields, events: &mut Vec<StreamEvent>) -> Result<()> {
    match content.str_or_empty("type").as_str() {
        "text" => events.push(StreamEvent::Text(content.str_or_empty("text"))),
        "thought_summary" | "thought_signature" => {}
        other => return unsupported("output", other),
    }
    Ok(())
}

fn read_step(step: &Fields, events: &mut Vec<StreamEvent>) -> Result<()> {
    match step.str_or_empty("type").as_str() {
        "thought" | "user_input" => Ok(()),
        "model_output" if !step.has("error") => {
            step.objects("content").iter().try_for_each(|content| read_content(content, events))
        }
        other => unsupported("output", other),
    }
}

fn stop(interaction: &Fields) -> StreamEvent {
    StreamEvent::Stop(if interaction.str_or_empty("status") == "completed" { Stop::Natural } else { Stop::Unknown })
}

impl ReplyReader for Reader {
    fn unstreamed(&mut self, reply: Fields, events: &mut Vec<StreamEvent>) -> Result<()> {
        reply.objects("steps").iter().try_for_each(|step| read_step(step, events))?;
        events.push(stop(&reply));
        Ok(())
    }

    fn chunk(&mut self, mut chunk: Fields, events: &mut Vec<StreamEvent>) -> Result<()> {
        match chunk.str_or_empty("event_type").as_str() {
            "step.start" => read_step(&chunk.take_object("step")?, events)?,
            "step.delta" => read_content(&chunk.take_object("delta")?, events)?,
            "interaction.completed" => events.push(stop(&chunk.take_object("interaction")?)),
            _ => {}
        }
        Ok(())
    }
}
