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
