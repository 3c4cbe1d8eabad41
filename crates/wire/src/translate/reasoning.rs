//! Collects the reasoning that a provider requires in the next turn of a conversation with tools.

use std::sync::LazyLock;

use memchr::memmem::Finder;

use crate::json::{Fields, Json, Node, non_empty};

enum Block {
    Thinking { text: String, signature: String },
    Redacted(Json),
}

#[derive(Default)]
pub(super) struct ReasoningBuffer {
    /// Anthropic's thinking blocks, and Converse's reasoning in the same form.
    blocks: Vec<Block>,
    /// The `reasoning_content` of DeepSeek and similar providers.
    content: String,
    /// OpenRouter's `reasoning_details`.
    details: Vec<Json>,
    /// The encrypted reasoning items of a Responses reply.
    items: Vec<Json>,
}

impl ReasoningBuffer {
    /// Collects reasoning from a whole reply, or from one event of a stream.
    pub fn collect(&mut self, json: &[u8]) {
        static MARKERS: LazyLock<[Finder; 5]> = LazyLock::new(|| {
            ["thinking\"", "\"signature\"", "\"reasoning_", "\"reasoningContent", "\"encrypted_content"]
                .map(Finder::new)
        });
        if !MARKERS.iter().any(|marker| marker.find(json).is_some()) {
            return;
        }
        let Ok(reply) = Fields::parse(json) else { return };
        let in_event = [reply.get("content_block"), reply.get("delta")].into_iter().flatten();
        let in_reply = reply.get("content").and_then(|content| content.list().ok()).unwrap_or_default();
        for block in in_event.chain(in_reply) {
            self.collect_block(block);
        }
        let converse_blocks = reply.at(&["output", "message", "content"]).and_then(|content| content.list().ok());
        for block in converse_blocks.into_iter().flatten().chain(reply.get("delta")).flat_map(Node::fields) {
            block.get("reasoningContent").into_iter().flat_map(Node::fields).for_each(|it| self.collect_converse(it));
        }
        let finished_item = reply.get("item").filter(|_| reply.str_or_empty("type") == "response.output_item.done");
        let output = reply.get("output").and_then(|output| output.list().ok()).unwrap_or_default();
        for item in output.into_iter().chain(finished_item).flat_map(Node::fields) {
            if item.str_or_empty("type") == "reasoning" && item.has("encrypted_content") {
                let kept = ["type", "id", "summary", "encrypted_content"].into_iter();
                self.items.push(kept.fold(object! {}, |kept, name| kept.with(name, item.get(name))));
            }
        }
        for choice in reply.objects("choices") {
            for message in [choice.get("message"), choice.get("delta")].into_iter().flatten() {
                self.collect_message(message);
            }
        }
    }

    fn collect_block(&mut self, node: Node) {
        let block = node.fields().unwrap_or_default();
        let (more_text, more_signature) = (block.str_or_empty("thinking"), block.str_or_empty("signature"));
        match (block.str_or_empty("type").as_str(), self.blocks.last_mut()) {
            ("thinking", _) => self.blocks.push(Block::Thinking { text: more_text, signature: more_signature }),
            ("redacted_thinking", _) => self.blocks.push(Block::Redacted(Json::of(node))),
            ("thinking_delta" | "signature_delta", Some(Block::Thinking { text, signature })) => {
                text.push_str(&more_text);
                signature.push_str(&more_signature);
            }
            _ => {}
        }
    }

    /// Collects a whole `reasoningContent` block, or a delta of one. A signature ends a block.
    fn collect_converse(&mut self, mut content: Fields) {
        if let Some(data) = content.get("redactedContent") {
            return self.blocks.push(Block::Redacted(object! {"type": "redacted_thinking", "data": data}));
        }
        let content = content.take("reasoningText").and_then(|whole| whole.fields().ok()).unwrap_or(content);
        let (more_text, more_signature) = (content.str_or_empty("text"), content.str_or_empty("signature"));
        match self.blocks.last_mut() {
            Some(Block::Thinking { text, signature }) if signature.is_empty() || content.get("text").is_none() => {
                text.push_str(&more_text);
                signature.push_str(&more_signature);
            }
            _ => self.blocks.push(Block::Thinking { text: more_text, signature: more_signature }),
        }
    }

    fn collect_message(&mut self, node: Node) {
        let mut message = node.fields().unwrap_or_default();
        self.content.push_str(&message.str_or_empty("reasoning_content"));
        self.details.extend(message.take_list("reasoning_details").unwrap_or_default().into_iter().map(Json::of));
    }

    /// The collected reasoning, as fields of a chat message.
    pub fn fields(&self) -> Json {
        let block = |block: &Block| match block {
            Block::Thinking { text, signature } => {
                object! {"type": "thinking", "thinking": text, "signature": signature}
            }
            Block::Redacted(block) => block.clone(),
        };
        let blocks: Vec<_> = self.blocks.iter().map(block).collect();
        object! {
            "thinking_blocks": non_empty(&blocks),
            "reasoning_content": Some(&self.content).filter(|content| !content.is_empty()),
            "reasoning_details": non_empty(&self.details),
            "reasoning_items": non_empty(&self.items),
        }
    }
}
