"""Writes AWS's binary event streams."""

import base64
import json
import struct
import zlib

STRING = 7


def frame(headers, payload):
    head = b"".join(
        struct.pack("B", len(name)) + name.encode() + struct.pack(">BH", STRING, len(value)) + value.encode()
        for name, value in headers.items()
    )
    return checksummed(checksummed(struct.pack(">II", 16 + len(head) + len(payload), len(head))) + head + payload)


def checksummed(data):
    return data + struct.pack(">I", zlib.crc32(data))


def event(name, body):
    # Bedrock pads each event, to hide the length of its tokens.
    payload = json.dumps(body | {"p": "abcdefghijklm"}, ensure_ascii=False).encode()
    return frame({":event-type": name, ":content-type": "application/json", ":message-type": "event"}, payload)


def chunk(body):
    return event("chunk", {"bytes": base64.b64encode(json.dumps(body, ensure_ascii=False).encode()).decode()})


def exception(name, message):
    headers = {":exception-type": name, ":content-type": "application/json", ":message-type": "exception"}
    return frame(headers, json.dumps({"message": message}).encode())
