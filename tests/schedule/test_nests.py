from random import Random

import pytest

from benchmarks.scaling import elementwise_chain
from mlir_rl import Program
from mlir_rl.schedule.state import State


@pytest.mark.parametrize("seed", range(5))
def test_replacing_a_nest_acts_as_on_a_dict_and_leaves_earlier_versions_alone(seed):
    random, start = Random(seed), State.start(Program.from_text(elementwise_chain(3))).nests
    versions = [(start, start.to_dict())]
    for number in range(40):
        nests, expected = random.choice(versions)
        nest = random.choice(list(expected.values()))._replace(reordered_at=number)
        versions.append((nests.replacing(nest), expected | {nest.tag: nest}))
    for nests, expected in versions:
        assert list(nests.items()) == list(nests.to_dict().items()) == list(expected.items())
        assert len(nests) == 3
        assert "operation_0" in nests
        assert "operation_3" not in nests
        assert nests.get("operation_3") is None
