"""The names in policy and checkpoint files, which are part of the file format.

The tests that resume the fixtures fail on a missing or unknown tensor, which ties the code to them.
"""

import re

import numpy as np
import pytest
from helpers import ROOT

import steadyrl
from steadyrl.storage import FORMATS, load_tensors, save_tensors

FIXTURES = ROOT / "tests/fixtures"
POLICY_PATH = FIXTURES / "format-4/a2c/policy.safetensors"


def list_header_keys(header, prefix=""):
    for key, value in header.items():
        yield prefix + key
        if key in ("architecture", "log", "sums", "spaces") and isinstance(value, dict):
            yield from list_header_keys(value, f"{prefix}{key}.")


def list_stored_keys():
    keys = set()
    for path in FIXTURES.rglob("*.safetensors"):
        kind = "checkpoint" if path.stem == "checkpoint" else "policy"
        tensors, header = load_tensors(path, kind)
        # The optimizer and the target network repeat the names of the parameters.
        names = (re.sub(r"/(mu|nu|target)/.*", r"/\1/*", name) for name in tensors)
        keys |= {f"{kind} tensor {re.sub(r'groups/\d+', 'groups/*', name)}" for name in names}
        keys |= {f"{kind} header {key}" for key in list_header_keys(header)}
    return sorted(keys)


def test_fixtures_of_all_formats_load_with_the_pinned_keys():
    assert list_stored_keys() == (FIXTURES / "stored-keys.txt").read_text().splitlines()


def test_current_format_has_fixtures():
    for kind, version in FORMATS.items():
        assert list(FIXTURES.glob(f"format-{version}/*/{kind}.safetensors"))


@pytest.mark.parametrize(
    ("removed", "added", "message"),
    [
        ("reward_statistics/has_terminated", "renamed", "unknown"),
        ("observation_moments/mean", None, "observation_moments/mean is missing"),
        (None, "params/actor/extra", "params/actor/extra is unknown"),
    ],
)
def test_policy_with_missing_or_unknown_tensor_is_rejected(removed, added, message, tmp_path):
    tensors, header = load_tensors(POLICY_PATH, "policy")
    tensors.pop(removed, None)
    if added:
        tensors[added] = np.zeros((), np.float32)
    save_tensors(tmp_path / "policy.safetensors", "policy", tensors, header)
    with pytest.raises(steadyrl.StorageError, match=message):
        steadyrl.load(tmp_path / "policy.safetensors")
