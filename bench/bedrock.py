"""Times a fleet against a mock of Bedrock's quota, through Tidegate and with the plain SDK. Run scripts/setup first.

The mock reserves a call's input and `max_tokens`, and settles to its uncached input, its cache writes and ten times its
output. It refuses with no headers. The floor is the time that the quota needs to supply the settled tokens. It leaves
out the last call's own duration, so no client can reach it. Each contender has its own mock, and all run at once.
"""

import argparse
import asyncio
import contextlib
import sys
import tempfile
from pathlib import Path
from typing import Any

import anthropic

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT / "tests"), str(ROOT / "tests" / "agents")]

from cell import gateway  # noqa: E402
from clouds.fleet import Fleet  # type: ignore[import-not-found]  # noqa: E402
from clouds.mocks.bedrock import SONNET  # type: ignore[import-not-found]  # noqa: E402
from clouds.mocks.iam import REGION  # type: ignore[import-not-found]  # noqa: E402
from clouds.mocks.quota import Bucket, Window  # type: ignore[import-not-found]  # noqa: E402

QUOTAS = {"bucket": Bucket, "window": Window}
SDK_RETRIES = {"sdk": anthropic.DEFAULT_MAX_RETRIES, "sdk-100-retries": 100}
CONTENDERS = ["tidegate-configured", "tidegate-learned", *SDK_RETRIES]


async def contend(name: str, quota: str, options: argparse.Namespace) -> str:
    fleet = Fleet(options.agents, options.calls, options.max_tokens)
    async with contextlib.AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        # The mock makes an event loop of its own.
        bedrock = fleet.bedrock(QUOTAS[quota](options.tpm), folder)
        await asyncio.to_thread(stack.enter_context, bedrock)
        client: Any
        if name in SDK_RETRIES:
            client = anthropic.AsyncAnthropicBedrock(
                base_url=bedrock.url, aws_region=REGION, api_key=bedrock.iam.api_key, max_retries=SDK_RETRIES[name]
            )
        else:
            config = f'[providers.aws]\nkind = "bedrock"\nregion = "{REGION}"\nbase_url = "{bedrock.url}"\n'
            if name == "tidegate-configured":
                config += f"[[providers.aws.limits]]\ntpm = {options.tpm}\n"
            (folder / "tidegate.toml").write_text(config)
            env = bedrock.iam.issue().env | {"HOME": str(folder), "AWS_EC2_METADATA_DISABLED": "true"}
            url = await stack.enter_async_context(
                gateway(options.binary, folder / "tidegate.toml", env, folder / "log")
            )
            client = anthropic.AsyncAnthropic(base_url=url, api_key="unused")
        outcome = await fleet.run(client, SONNET if name in SDK_RETRIES else f"aws/{SONNET}", bedrock)
    row = f"{quota:7} {name:20} {outcome.finished:4}/{fleet.agents:<4} {outcome.refusals:8} {outcome.seconds:7.1f} s"
    if outcome.finished == fleet.agents and outcome.floor:
        row += f" {outcome.floor:7.1f} s {outcome.seconds / outcome.floor:6.2f}"
    return row


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=ROOT / "target" / "debug" / "tidegate")
    parser.add_argument("--contender", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--quota", nargs="+", choices=list(QUOTAS), default=list(QUOTAS), help="how the quota refills")
    parser.add_argument("--agents", type=int, default=60)
    parser.add_argument("--calls", type=int, default=6, help="calls that each agent makes in turn")
    parser.add_argument("--max-tokens", type=int, default=4096)
    parser.add_argument("--tpm", type=int, default=220_000)
    options = parser.parse_args()
    runs = [contend(name, quota, options) for quota in options.quota for name in options.contender]
    print(f"{'quota':7} {'contender':20} {'finished':>9} {'refusals':>8} {'time':>9} {'floor':>9} {'ratio':>6}")
    print(*await asyncio.gather(*runs), sep="\n")


if __name__ == "__main__":
    asyncio.run(main())
