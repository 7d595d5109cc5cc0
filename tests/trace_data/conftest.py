import json

import pytest

from trace_data import generate_episodes
from trace_data.alchemy.episodes import Episodes
from trace_data.alchemy.published import episodes_json


@pytest.fixture(scope="session")
def two_episodes():
    """The text of a small episode file, with each transition on a line of its own."""
    _, val = generate_episodes("withheld")
    text = episodes_json(Episodes(val.stones[:2], val.support[:2], val.queries[:2]), "val")
    return json.dumps(json.loads(text), indent=1)
