import json

import pytest

from rocm_rl.rocm.probes import PROBES
from tests import jobs


@pytest.mark.parametrize("name", PROBES)
def test_its_fault_is_absent(name):
    [outcome] = json.loads(jobs.cli("doctor", "--json", "--probe", name).stdout)["probes"]
    print(outcome)
    assert outcome["status"] == "absent"
