"""Extracts endpoints and model names from the source of the vendors' Python SDKs."""

import ast
import re
from pathlib import Path

import anthropic
import openai
from google import genai

ROOTS = {
    "openai": Path(openai.__file__).parent,
    "anthropic": Path(anthropic.__file__).parent,
    "gemini": Path(genai.__file__).parent,
}
# Example values for the placeholders in the paths of Google's older resources.
GEMINI_NAMES = {
    "model": "models/x",
    "models_url": "models",
    "operationName": "operations/x",
    "file_search_store_name": "fileSearchStores/x",
    "parent": "fileSearchStores/x",
    "caches.name": "cachedContents/x",
    "documents.name": "fileSearchStores/x/documents/x",
    "file_search_stores.name": "fileSearchStores/x",
    "models.name": "models/x",
    "tunings.name": "tunedModels/x",
}
VERTEX_ONLY = "fetchPredictOperation|validateReinforcementTuningReward|:computeTokens"


def plain(template):
    return re.sub(r"\{+[^}]+\}+", "x", template.split("?")[0])


def generated_endpoints(vendor, prefix):
    call = r"self\._(get|post|put|patch|delete|get_api_list)\(\s*(?:path_template\(\s*)?f?\"([^\"]+)\"((?s:.){0,1500})"
    for file in (ROOTS[vendor] / "resources").rglob("*.py"):
        source = file.read_text()
        for verb, path, rest in re.findall(f"(?={call})", source):
            named = re.search(r'method="(\w+)"', rest.split("\n\n")[0]) if verb == "get_api_list" else None
            yield (named[1] if named else verb.removesuffix("_api_list")).upper(), prefix + plain(path)
        for path in re.findall(r'merge_raw_path = .*? \+ b"([^"]+)"', source):
            yield "WEBSOCKET", prefix + path


def outside_vertex(node):
    """Yields every AST node except those that run only on Vertex."""
    yield node
    is_vertex = isinstance(node, ast.If) and ast.unparse(node.test) == "self._api_client.vertexai"
    for child in node.orelse if is_vertex else ast.iter_child_nodes(node):
        yield from outside_vertex(child)


def older_gemini_endpoints(file):
    for function in ast.walk(ast.parse(file.read_text())):
        source = ast.unparse(function) if isinstance(function, ast.FunctionDef) else ""
        verb = re.search(r"_api_client\.request(?:_streamed)?\(\s*'(\w+)'", source)
        for node in outside_vertex(function) if verb and not re.search(VERTEX_ONLY, source) else ():
            statement = ast.unparse(node) if isinstance(node, ast.Assign) else ""
            if found := re.fullmatch(r"path = '(upload/\{api_version}/)?(?:\{(\w+)})?([^']*)'", statement):
                upload, name, rest = found.groups()
                start = GEMINI_NAMES.get(name) or GEMINI_NAMES[f"{file.stem}.{name}"] if name else ""
                yield verb[1].upper(), plain(f"{'/upload' if upload else ''}/v1beta/{start}{rest}")


def gemini_endpoints():
    for file in (ROOTS["gemini"] / "_gaos").glob("*.py"):
        for verb, path in re.findall(r'method="(\w+)",\s+path="([^"]+)"', file.read_text()):
            # A client can choose either version, and `/v1` is shared with the other vendors.
            yield from ((verb, plain(path.replace("{api_version}", version))) for version in ("v1beta", "v1"))
    for file in ROOTS["gemini"].glob("[a-z]*.py"):
        if "/ws/google.ai" in (source := file.read_text()):
            yield "WEBSOCKET", "/ws/google.ai.generativelanguage.x"
        if "_api_client.request" in source:
            yield from older_gemini_endpoints(file)


def endpoints():
    """Returns every endpoint as (vendor, method, path)."""
    login = re.findall(r'TOKEN_ENDPOINT = "(.+)"', (ROOTS["anthropic"] / "lib/credentials/_constants.py").read_text())
    each = {
        "openai": generated_endpoints("openai", "/v1"),
        "anthropic": [*generated_endpoints("anthropic", ""), ("POST", *login)],
        "gemini": gemini_endpoints(),
    }
    return {(vendor, method, path) for vendor, found in each.items() for method, path in found}


def models():
    """Returns every model as (vendor, name), except moderation models, which are free."""
    files = {
        "openai": [*ROOTS["openai"].glob("types/**/*_model.py"), ROOTS["openai"] / "types/shared/all_models.py"],
        "anthropic": [ROOTS["anthropic"] / "types/model.py"],
        "gemini": [ROOTS["gemini"] / f"_gaos/types/interactions/{name}.py" for name in ("model", "agentoption")],
    }
    return {
        (vendor, name.value)
        for vendor, paths in files.items()
        for path in paths
        for alias in ast.parse(path.read_text()).body
        if isinstance(alias, ast.Assign | ast.AnnAssign) and "Literal" in ast.unparse(alias)
        for name in ast.walk(alias)
        if isinstance(name, ast.Constant) and "moderation" not in name.value
    }
