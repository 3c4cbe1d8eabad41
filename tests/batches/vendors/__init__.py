"""Mocks of the vendors' batch APIs, each with its own limits and its own bill."""

from .anthropic_api import Anthropic
from .gemini_api import Gemini
from .openai_api import Azure, OpenAI

__all__ = ["Anthropic", "Azure", "Gemini", "OpenAI"]
