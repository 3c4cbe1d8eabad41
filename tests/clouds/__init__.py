"""Tidegate in front of Bedrock, Vertex and Azure."""

import sys
from pathlib import Path

# The clouds' mocks serve the models of the vendors' mocks.
sys.path.append(str(Path(__file__).parents[1] / "agents"))
