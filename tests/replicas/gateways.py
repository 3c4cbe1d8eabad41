from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice

from helpers import chat, get

DAY_OF_12 = "[providers.main]\nkind = 'openai'\n[[providers.main.limits]]\nrpd = 12\n"


def healthy(gateways):
    return all(get(gateway, "/healthz") == {"status": "ok", "replicas": len(gateways)} for gateway in gateways)


def answered(gateways, calls, **more):
    with ThreadPoolExecutor(calls) as pool:
        return sum(
            status == 200 for status, *_ in pool.map(lambda one: chat(one, **more), islice(cycle(gateways), calls))
        )


def all_show(gateways, calls):
    """Whether every gateway's totals, and its ledger, have this many answered calls."""
    totals = [get(gateway, "/tidegate/v1/status")["totals"] for gateway in gateways]
    recorded = [get(gateway, "/tidegate/v1/usage")["total"]["calls"] for gateway in gateways]
    return {each["calls"] - each["failed"] for each in totals} == set(recorded) == {calls}
