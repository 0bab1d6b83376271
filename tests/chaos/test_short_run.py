"""The plan of the faults, and proof that the harness can fail."""

from itertools import chain

import pytest

from tests.chaos.audit import InexactError
from tests.chaos.rig import Rig
from tests.chaos.run import FAULTS, full_plan, run


@pytest.mark.slow
@pytest.mark.servers
def test_a_fault_leaves_every_number_exact_until_a_safeguard_is_taken_out(tmp_path):
    with Rig(tmp_path, seed=1, brokers=1, rate=100) as rig:
        rig.start()
        run(rig, ["kill-before-commit"])

        for worker in rig.workers:
            worker.env["CHAOS_WITHOUT"] = "restore"
        with pytest.raises(InexactError, match="table counts"):
            run(rig, ["lost-folder"], patience_s=0)


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_the_full_plan_has_300_faults_of_every_kind(seed):
    kinds = list(chain(*full_plan(seed)))
    assert len(kinds) == 300
    assert set(kinds) == set(FAULTS)
    assert sum(kind.startswith(("redis-", "mysql-")) for kind in kinds) < 150
