"""Makes agents durable. Each submodule adapts one framework; the names here are for adapting another."""

from ._adapter import Adapter
from ._steps import ask, emit, group, model_step, step

__all__ = ["Adapter", "ask", "emit", "group", "model_step", "step"]
