"""A prompt cache. A prompt is a list of blocks, and a token is four characters of their JSON."""

import hashlib
import json


def count_tokens(blocks):
    return sum(len(json.dumps(block)) // 4 for block in blocks)


class PromptCache:
    def __init__(self):
        self.prefixes = set()

    def use(self, model, blocks, minimum, marks=None):
        """Returns the tokens read and written. With `marks`, only prefixes that end at those blocks are written."""
        digest, tokens, prefixes = hashlib.sha256(model.encode()), 0, []
        for block in blocks:
            digest.update(json.dumps(block, sort_keys=True).encode())
            tokens += count_tokens([block])
            prefixes.append((digest.digest(), tokens))
        # Anthropic's prompt caching guide: each mark looks back over 20 blocks.
        sought = prefixes if marks is None else [p for mark in marks for p in prefixes[max(0, mark - 19) : mark + 1]]
        read = max((size for key, size in sought if key in self.prefixes), default=0)
        kept = prefixes if marks is None else [prefixes[mark] for mark in marks]
        kept = {key: size for key, size in kept if size >= minimum}
        self.prefixes.update(kept)
        return read, max([read, *kept.values()]) - read
